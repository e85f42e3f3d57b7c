{# The entry point of a matmul kernel, which calls its `project_N` for segment N. The grid is tiles
   of rows by blocks of columns, so that neighbouring workgroups share their weights. #}
@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    {% if matrix_size is defined %}
    @builtin(subgroup_id) subgroup: u32,
    {% endif %}
) {
    let block = id.z * {{ grid_width }}u + id.y;
    {% if splits > 1 %}
    depth_split = id.x % {{ splits }}u;
    {% endif %}
    {% if experts %}
    expert = expert_of(id.x);
    expert_slot = expert;
    {% if experts.slots %}
    if expert < {{ experts.count }}u { expert_slot = {{ experts.slots }}[expert]; }
    {% endif %}
    {% elif heads %}
    tile_head = id.x % {{ heads }}u;
    {% endif %}
    {% for segment in segments %}
    {{ "else " if not loop.first }}if block < {{ segment.first_block + segment.blocks }}u {
        {% if experts %}
        if expert_slot < {{ segment.experts[0] }}u || expert_slot >= {{ segment.experts[1] }}u { return; }
        {% endif %}
        project_{{ loop.index0 }}(id.x / {{ splits }}u, block - {{ segment.first_block }}u, thread{{ ", subgroup" if matrix_size is defined }});
    }
    {% endfor %}
}

{# The grid is tiles of rows by blocks of columns, so that neighbours share their weights. #}
@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    {% if matrices is defined %}
    @builtin(subgroup_id) subgroup: u32,
    {% endif %}
) {
    let block = id.z * {{ fold }}u + id.y;
    {% if experts %}
    expert = expert_of(id.x);
    stacked = expert;
    {% if slot_table %}
    if expert < {{ expert_count }}u { stacked = {{ slot_table }}[expert]; }
    {% endif %}
    {% endif %}
    {% for segment in segments %}
    {{ "else " if not loop.first }}if block < {{ segment.first_block + segment.blocks }}u {
        {% if experts %}
        if stacked < {{ segment.experts[0] }}u || stacked >= {{ segment.experts[1] }}u { return; }
        {% endif %}
        project_{{ loop.index0 }}(id.x, block - {{ segment.first_block }}u, thread{{ ", subgroup" if matrices is defined }});
    }
    {% endfor %}
}

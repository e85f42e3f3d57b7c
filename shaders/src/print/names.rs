use std::collections::HashSet;

/// Legal in WGSL, and taken in one of the dialects or by the preludes.
const TAKEN: &str = "and and_eq bitand bitor bool char compl constant double f16 f32 float generic \
    global half i32 image2d_t int kernel local long main not not_eq or or_eq pipe private read_only \
    read_write short signed size_t u16 u32 u64 uchar uint ulong uniform unix linux unsigned ushort \
    vec void write_only xor xor_eq CONSTANT FUNCTION INFINITY INPUT KERNEL MAKE MAXFLOAT \
    METHOD NAN NULL OUTPUT STORAGE UPDATED WORKGROUP ZERO \
    barrier ceil cos exp exp2 floor fma log log2 pow rint rsqrt sign sin sqrt tanh trunc";
const TAKEN_PREFIXES: [&str; 13] = [
    "as_",
    "to_",
    "wgsl_",
    "vec2",
    "vec3",
    "vec4",
    "matrix_",
    "WGSL_",
    "WORKGROUP_",
    "M_",
    "atomic_",
    "convert_",
    "get_",
];

/// Gives out identifiers that differ from each other and from C's own.
#[derive(Clone)]
pub(super) struct Names(HashSet<String>);

impl Names {
    pub fn new() -> Self {
        Self(TAKEN.split_whitespace().map(String::from).collect())
    }

    pub fn fresh(&mut self, wanted: &str) -> String {
        let mut stem = wanted.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        if stem.starts_with('_') || TAKEN_PREFIXES.iter().any(|taken| stem.starts_with(taken)) {
            stem.insert_str(0, "my_");
        }
        let (mut name, mut count) = (stem.clone(), 1);
        while !self.0.insert(name.clone()) {
            count += 1;
            name = format!("{stem}_v{count}");
        }
        name
    }
}

//! Identifiers that are safe in every dialect.

use std::collections::HashSet;

/// The names that are legal in WGSL, but are reserved in one of the dialects or by the preludes.
const RESERVED: &str = "and and_eq bitand bitor bool char compl constant double f16 f32 float generic \
    global half i32 image2d_t int kernel local long main not not_eq or or_eq pipe private read_only \
    read_write short signed size_t u16 u32 u64 uchar uint ulong uniform unix linux unsigned ushort \
    vec void write_only xor xor_eq CONSTANT FUNCTION INFINITY INPUT KERNEL MAKE MAXFLOAT \
    METHOD NAN NULL OUTPUT STORAGE UPDATED WORKGROUP ZERO \
    barrier ceil cos exp exp2 floor fma log log2 pow rint rsqrt sign sin sqrt tanh trunc";
const RESERVED_PREFIXES: [&str; 13] = [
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

/// The identifiers in use. It hands out new ones that differ from those and from C's own.
#[derive(Clone)]
pub(super) struct Identifiers(HashSet<String>);

impl Identifiers {
    pub fn new() -> Self {
        Self(RESERVED.split_whitespace().map(String::from).collect())
    }

    /// Returns an unused identifier that is as close to `wanted` as possible.
    pub fn fresh(&mut self, wanted: &str) -> String {
        let mut stem = wanted.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        if stem.starts_with('_') || RESERVED_PREFIXES.iter().any(|prefix| stem.starts_with(prefix))
        {
            stem.insert_str(0, "my_");
        }
        let mut name = stem.clone();
        let mut count = 1;
        while !self.0.insert(name.clone()) {
            count += 1;
            name = format!("{stem}_v{count}");
        }
        name
    }
}

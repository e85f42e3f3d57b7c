//! The targets that the installed ROCm can compile for. hiprtc crashes on any other, so this asks
//! the library beneath it, comgr.

use std::ffi::{CStr, c_char};
use std::path::Path;
use std::ptr;

use super::library::VendorLibrary;
use super::vendor::Vendor;

/// Returns whether ROCm knows a target such as `gfx906`. The error says why it cannot be asked.
pub(super) fn knows_target(name: &str, rocm: u32, root: Option<&Path>) -> Result<bool, String> {
    // comgr has version numbers of its own, which are lower, except in some file names on Windows.
    let library = VendorLibrary::find(Vendor::Amd, "amd_comgr", 2..=rocm, root)?;
    let suffix = format!("--{name}");
    // SAFETY: the types are those of `amd_comgr.h`, and each name is a static string.
    unsafe {
        let count: unsafe extern "C" fn(*mut usize) -> i32 =
            library.function("amd_comgr_get_isa_count")?;
        let name_at: unsafe extern "C" fn(usize, *mut *const c_char) -> i32 =
            library.function("amd_comgr_get_isa_name")?;
        let mut len = 0;
        count(&mut len);
        Ok((0..len).any(|index| {
            let mut known = ptr::null();
            name_at(index, &mut known) == 0
                && CStr::from_ptr(known).to_bytes().ends_with(suffix.as_bytes())
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_real_library_tells_a_target_from_a_part_of_its_name() {
        let Some(root) = std::env::var_os("ROCM_PATH") else { return };
        let knows = |name| knows_target(name, 7, Some(root.as_ref())).unwrap();
        assert_eq!(["gfx906", "gfx90", "gfx9999"].map(knows), [true, false, false]);
    }
}

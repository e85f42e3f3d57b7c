//! Returns freed heap memory to the operating system.

/// Releases the heap's free pages. glibc would otherwise keep those of a tokenizer and of graphs,
/// which are many small allocations.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
pub fn trim() {
    // SAFETY: this is glibc's signature, and any thread may call it at any time.
    unsafe extern "C" {
        safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
    }
    malloc_trim(0);
}

/// Other allocators release free pages by themselves.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn trim() {}

//! Keeps the process alive when a mapped file is truncated or its disk fails.
//!
//! Reading such a page raises SIGBUS. The handler puts zeros in place of the whole mapping and
//! marks it as lost, so the read goes on, and whoever checks the mark discards the results.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::{mem, ptr};

/// The addresses of one mapped file, and whether a read of them has failed.
struct GuardedMapping {
    addresses: Range<usize>,
    is_lost: bool,
}

/// The mappings that are guarded. The handler may take this lock: the signal goes to the thread
/// that read the page, and no thread reads a mapping while it holds the lock. It is std's mutex
/// because parking_lot's may allocate, which a signal handler must not do.
static MAPPINGS: Mutex<Vec<GuardedMapping>> = Mutex::new(Vec::new());
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

/// The type of a signal handler that is installed with `SA_SIGINFO`.
type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// Catches the bus errors of one mapping until it is dropped.
#[derive(Debug)]
pub(super) struct BusErrorGuard {
    start: usize,
}

impl BusErrorGuard {
    /// # Safety
    /// `bytes` is a whole read-only mapping, which outlives the guard.
    pub unsafe fn new(bytes: &[u8]) -> Self {
        PREVIOUS.get_or_init(install);
        let start = bytes.as_ptr().expose_provenance();
        mappings().push(GuardedMapping { addresses: start..start + bytes.len(), is_lost: false });
        Self { start }
    }

    /// Returns whether a read has failed, after which the mapping holds zeros.
    pub fn is_lost(&self) -> bool {
        mappings().iter().any(|mapping| mapping.addresses.start == self.start && mapping.is_lost)
    }
}

impl Drop for BusErrorGuard {
    fn drop(&mut self) {
        mappings().retain(|mapping| mapping.addresses.start != self.start);
    }
}

fn mappings() -> MutexGuard<'static, Vec<GuardedMapping>> {
    MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Installs the handler, and returns the action that it replaces.
fn install() -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and the handler has the type that the flags state.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        let mut previous: libc::sigaction = mem::zeroed();
        action.sa_sigaction = handle as Handler as usize;
        // On macOS a stack overflow is a bus error, and leaves only the alternate stack.
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`.
    let address = unsafe { (*info).si_addr() }.addr();
    if replace_with_zeros(address) {
        return;
    }
    let is_function =
        |action: &&libc::sigaction| ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction);
    // SAFETY: the earlier handler has the type that its flags state.
    unsafe {
        match PREVIOUS.get().filter(is_function) {
            Some(action) if action.sa_flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, Handler>(action.sa_sigaction)(signal, info, context);
            }
            Some(action) => {
                mem::transmute::<usize, extern "C" fn(c_int)>(action.sa_sigaction)(signal);
            }
            None => {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
        }
    }
}

/// Returns false if `address` is in none of the guarded mappings, or if the system refuses.
fn replace_with_zeros(address: usize) -> bool {
    let mut mappings = mappings();
    let Some(mapping) = mappings.iter_mut().find(|x| x.addresses.contains(&address)) else {
        return false;
    };
    mapping.is_lost = true;
    let start = ptr::with_exposed_provenance_mut(mapping.addresses.start);
    let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED;
    // SAFETY: the range is a mapping of ours, which is not unmapped while it is in the list.
    unsafe { libc::mmap(start, mapping.addresses.len(), libc::PROT_READ, flags, -1, 0) == start }
}

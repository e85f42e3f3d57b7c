//! The context that all of a driver's GPUs share, since memory and events are known only within
//! one.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::api::{Api, ContextDescriptor, ZeFields, ZeHandle, ZeResult};
use super::discovery::PhysicalDevice;

/// A driver's context, which lives while any of its GPUs is open.
pub(super) struct SharedContext {
    api: &'static Api,
    driver: ZeHandle,
    pub handle: ZeHandle,
}

impl SharedContext {
    /// Returns the context of a GPU's driver, and creates it if there is none.
    pub fn of(&PhysicalDevice { api, driver, .. }: &PhysicalDevice) -> Result<Arc<Self>, ZeResult> {
        static ALL: Mutex<Vec<Weak<SharedContext>>> = Mutex::new(Vec::new());
        let mut all = ALL.lock();
        all.retain(|context| context.strong_count() > 0);
        if let Some(known) = all.iter().filter_map(Weak::upgrade).find(|x| x.driver == driver) {
            return Ok(known);
        }
        let plain = ContextDescriptor::blank().tagged();
        let mut handle = ZeHandle::default();
        // SAFETY: it writes one handle.
        match unsafe { (api.create_context)(driver, &plain, &mut handle) } {
            0 => {
                let context = Arc::new(Self { api, driver, handle });
                all.push(Arc::downgrade(&context));
                Ok(context)
            }
            status => Err(status),
        }
    }
}

impl Drop for SharedContext {
    fn drop(&mut self) {
        // SAFETY: all that was made in it holds it, and so is gone.
        unsafe { (self.api.destroy_context)(self.handle) };
    }
}

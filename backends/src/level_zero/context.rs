//! The one context of a driver's cards. Memory and events are known only within a context.

use std::sync::{Arc, Mutex, Weak};

use super::api::{Api, ContextDescriptor, Fields, Object, Status};
use super::discovery::Card;
use crate::common::lock;

pub(super) struct Context {
    api: &'static Api,
    driver: Object,
    pub handle: Object,
}

impl Context {
    pub fn of(&Card { api, driver, .. }: &Card) -> Result<Arc<Self>, Status> {
        static ALL: Mutex<Vec<Weak<Context>>> = Mutex::new(Vec::new());
        let mut all = lock(&ALL);
        all.retain(|context| context.strong_count() > 0);
        if let Some(known) = all.iter().filter_map(Weak::upgrade).find(|x| x.driver == driver) {
            return Ok(known);
        }
        let (plain, mut handle) = (ContextDescriptor::blank().tagged(), Object::default());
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

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: all that was made in it holds it, and so is gone.
        unsafe { (self.api.destroy_context)(self.handle) };
    }
}

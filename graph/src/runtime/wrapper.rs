//! Devices that pass most calls on to another.

use std::time::Duration;

use crate::offload::{Bus, ExpertCacheControl};
use crate::task::Task;
use crate::{
    Buffer, Device, DeviceInfo, DriverLimits, Kernel, Kernels, Launch, MemoryInfo, Readback,
    Recording, Result, Tensor,
};

/// Defines [`Wrapper`] with those methods, and the [`Device`] that calls them.
macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        /// A [`Device`] whose methods are those of [`Self::inner`], but for the ones that it has
        /// itself. Name it by its path: with both traits in scope, calls are ambiguous.
        pub trait Wrapper: Send + Sync + 'static {
            fn inner(&self) -> &dyn Device;

            $(fn $name(&self, $($argument: $type),*) -> $result {
                self.inner().$name($($argument),*)
            })*
        }

        impl<T: Wrapper> Device for T {
            $(fn $name(&self, $($argument: $type),*) -> $result {
                Wrapper::$name(self, $($argument),*)
            })*
        }
    };
}

forward! {
    fn info() -> &DeviceInfo;
    fn memory_info() -> MemoryInfo;
    fn driver_limits() -> DriverLimits;
    fn kernels() -> Option<&dyn Kernels>;
    fn bus() -> Option<&dyn Bus>;
    fn expert_cache() -> Option<&dyn ExpertCacheControl>;
    fn allocate(bytes: usize) -> Result<Buffer>;
    fn allocate_in_ram(bytes: usize) -> Result<Buffer>;
    fn load_weight(weight: &Tensor) -> Result<Buffer>;
    fn write(to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()>;
    fn copy(from: &Buffer, to: &Buffer, len: usize) -> Result<()>;
    fn reaches(foreign: &Buffer) -> bool;
    fn read(from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>>;
    fn compile(task: &Task, choice: usize) -> Result<Option<Kernel>>;
    fn launch(launch: &Launch) -> Result<()>;
    fn record(launches: &[Launch]) -> Result<Recording>;
    fn replay(recording: &Recording) -> Result<()>;
    fn wait(deadline: Duration) -> Result<()>;
}

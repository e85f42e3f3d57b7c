//! The suites on a real GPU, where there is one.

use crate::support::conform;

#[test]
fn no_call_reaches_outside_a_buffer_of_a_real_gpu() {
    for gpu in super::real_gpus() {
        crate::bounds::check(&(gpu.clone() as _)).unwrap();
        crate::bounds::launch_with_ids_out_of_range(&*gpu, crate::support::suite_tasks()).unwrap();
    }
}

#[test]
fn a_real_gpu_conforms() {
    for gpu in super::real_gpus() {
        conform(&(gpu.clone() as _), 0, |_| true);
        conform(&(gpu as _), 1, |_| true);
    }
}

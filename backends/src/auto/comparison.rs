//! Times a native backend against wgpu on the same GPU, once, and keeps the verdict in a file.

use std::path::Path;
use std::time::Duration;

use strata_core::{DeviceInfo, Options, Result, fingerprint};

use crate::benchmark::{Benchmark, Layers};
use crate::{Backend, atomic_file};

/// wgpu is chosen if it takes less than this part of the native backend's time. It has to lead
/// clearly, since only a native backend can pin experts and use a copy queue.
const LEAD: f64 = 0.9;

/// Returns whichever of `native` and wgpu is faster on the first GPU of `native`.
pub(super) fn native_or_wgpu(native: Backend) -> Backend {
    let first = |backend: Backend| backend.devices().ok()?.into_iter().next();
    let (Some(folder), Some(gpu)) = (Options::default().cache, first(native)) else {
        return native;
    };
    let key = fingerprint((&gpu.name, &gpu.driver, env!("CARGO_PKG_VERSION")));
    let file = folder.join(format!("auto/{native}-{key:016x}.txt"));
    let has_rival = || first(Backend::Wgpu).is_some_and(|other| is_same_gpu(native, &gpu, &other));
    let time = |backend: Backend| {
        tracing::info!(target: "strata::notice", "timing {backend} on {}, once", gpu.name);
        Benchmark::new(&crate::open(backend)?, Layers::Dense)?.time_request()
    };
    verdict(&file, native, has_rival, time)
}

/// Returns whether wgpu's `other` is of the same maker and kind as `gpu`. Drivers spell the rest of
/// a name differently.
fn is_same_gpu(native: Backend, gpu: &DeviceInfo, other: &DeviceInfo) -> bool {
    let makers: &[&str] = match native {
        Backend::Cuda => &["NVIDIA", "Tesla", "Quadro"],
        Backend::Hip => &["AMD", "Radeon"],
        _ => &["Intel"],
    };
    gpu.kind == other.kind && makers.iter().any(|maker| other.name.contains(maker))
}

/// Returns the backend that `file` names, and first times both if it names neither. `has_rival`
/// says whether wgpu reaches the GPU.
fn verdict(
    file: &Path,
    native: Backend,
    has_rival: impl Fn() -> bool,
    time: impl Fn(Backend) -> Result<Duration>,
) -> Backend {
    let text = std::fs::read_to_string(file).unwrap_or_default();
    match text.lines().next().and_then(|name| name.parse().ok()) {
        Some(Backend::Wgpu) => return if has_rival() { Backend::Wgpu } else { native },
        Some(stored) if stored == native => return native,
        _ => {}
    }
    let keep = |backend: Backend, why: &str| {
        atomic_file::write(file, format!("{backend}\n{why}\n").as_bytes()).is_ok()
    };
    // This is written first, so that a driver that crashes is not tried again. Without a file, the
    // timing would delay every start, and its result could differ between them.
    if !keep(native, "wgpu was not timed") || !has_rival() {
        return native;
    }
    let [own, portable] = [native, Backend::Wgpu].map(|backend| {
        let passed_over = |why: &_| tracing::warn!("passing over the {backend} backend: {why}");
        time(backend).inspect_err(passed_over).map_or(f64::INFINITY, |time| time.as_secs_f64())
    });
    let faster = if portable < LEAD * own { Backend::Wgpu } else { native };
    let times = format!("{native} took {:.1} ms, and wgpu {:.1} ms", own * 1e3, portable * 1e3);
    tracing::info!(target: "strata::notice", "--backend auto now means {faster}: {times}");
    keep(faster, &times);
    faster
}

#[cfg(test)]
mod tests {
    use strata_core::Error;

    use super::*;

    /// Returns the verdict when HIP and wgpu take those milliseconds. With `None`, the gate refuses.
    fn with_times(file: &Path, hip: Option<u64>, wgpu: Option<u64>) -> Backend {
        let time = |backend| {
            let own = if backend == Backend::Hip { hip } else { wgpu };
            own.map(Duration::from_millis).ok_or(Error::Wrong("a kernel is wrong".into()))
        };
        verdict(file, Backend::Hip, || true, time)
    }

    #[test]
    fn wgpu_is_chosen_only_if_it_is_right_and_clearly_faster() {
        let cases = [
            (Some(100), Some(80), Backend::Wgpu),
            (Some(100), Some(95), Backend::Hip),
            (Some(100), None, Backend::Hip),
            (None, Some(500), Backend::Wgpu),
            (None, None, Backend::Hip),
        ];
        for (hip, wgpu, expected) in cases {
            let folder = tempfile::tempdir().unwrap();
            assert_eq!(with_times(&folder.path().join("auto/a"), hip, wgpu), expected);
        }
    }

    #[test]
    fn a_verdict_is_kept_unless_it_is_damaged_or_wgpu_is_gone() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("a");
        let untimed = |file: &Path, has_rival| {
            verdict(file, Backend::Hip, || has_rival, |_| panic!("it is timed"))
        };
        assert_eq!(with_times(&file, Some(9), Some(1)), Backend::Wgpu);
        assert_eq!([untimed(&file, true), untimed(&file, false)], [Backend::Wgpu, Backend::Hip]);
        std::fs::write(&file, "wg").unwrap();
        assert_eq!(with_times(&file, Some(1), Some(9)), Backend::Hip);
        assert_eq!(untimed(&file, true), Backend::Hip);
        assert_eq!(untimed(&file.join("beneath a file"), true), Backend::Hip);
    }

    #[test]
    fn a_timing_that_crashes_is_not_repeated() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("a");
        let crash = || verdict(&file, Backend::Hip, || true, |_| panic!("the driver crashes"));
        assert!(std::panic::catch_unwind(crash).is_err());
        assert_eq!(crash(), Backend::Hip);
    }
}

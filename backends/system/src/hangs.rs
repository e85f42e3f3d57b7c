//! The known reasons for which one vendor's GPUs hang or are lost.

use strata_core::Error;

const AMD_POWER_GATING: &str = "AMD cards also stall in power gating (GFXOFF), which the kernel \
                                option amdgpu.ppfeaturemask turns off when its bit 0x8000 is clear";

/// Returns [`Error::likely_cause`], followed by what is known of the failed device's vendor.
pub fn likely_cause(error: &Error) -> Option<String> {
    let cause = error.likely_cause()?;
    let is_amd = |device: &str| ["AMD", "Radeon", "RADV"].iter().any(|word| device.contains(word));
    Some(match failed_device(error) {
        Some(device) if is_amd(device) => format!("{cause}; {AMD_POWER_GATING}"),
        _ => cause,
    })
}

fn failed_device(error: &Error) -> Option<&str> {
    match error {
        Error::During { cause, .. } => failed_device(cause),
        Error::Timeout { device, .. } | Error::Device { device, .. } => Some(device),
        _ => None,
    }
}

//! Runs the same tokens through two engines, and compares their logits position by position.

use std::sync::mpsc::sync_channel;

use strata_core::compare::{argmax, kl_divergence};

use crate::{Bucket, Engine, Error, Output, Result, Sampler, StepPart};

/// How two engines' logits at one position compare.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Agreement {
    /// The KL divergence. It is infinite where only the engine under test has logits that are not
    /// finite.
    pub kl: f64,
    /// Whether both have the same likeliest token.
    pub same_top: bool,
}

/// Runs `tokens` as a generation does: the first `prefill` as a prompt, and the others in one
/// decode step each. `progress` is told how many are done.
///
/// The result ends early where logits are not finite: with an infinite KL if they are the
/// engine's alone, and with [`Error::NonFinite`] if they are the reference's.
pub fn replay(
    engine: &mut Engine,
    reference: &mut Engine,
    tokens: &[u32],
    prefill: usize,
    mut progress: impl FnMut(usize),
) -> Result<Vec<Agreement>> {
    engine.check_fits(tokens.len())?;
    std::thread::scope(|scope| {
        // Logits of a long generation take gigabytes, so the two go in step.
        let (sender, expected) = sync_channel(1);
        let reference_thread = scope.spawn(move || {
            reference.score_while(tokens, 0, |_, logits| sender.send(logits.to_vec()).is_ok())
        });
        let mut agreements = Vec::new();
        let scored = generate_known(engine, tokens, prefill, &mut |found| {
            let Ok(expected) = expected.recv() else { return false };
            let same_top = argmax(found) == argmax(&expected);
            agreements.push(Agreement { kl: kl_divergence(found, &expected), same_top });
            progress(agreements.len());
            true
        });
        // If the reference fails at the same position, the fault is not the engine's.
        let _ = expected.recv();
        drop(expected);
        reference_thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        match scored {
            Err(Error::NonFinite { .. }) => {
                agreements.push(Agreement { kl: f64::INFINITY, same_top: false });
            }
            other => other?,
        }
        Ok(agreements)
    })
}

/// Runs known tokens through prefill and decode steps, and gives `each` the logits of every
/// position until it returns false.
fn generate_known(
    engine: &mut Engine,
    tokens: &[u32],
    prefill: usize,
    each: &mut dyn FnMut(&[f32]) -> bool,
) -> Result<()> {
    let (prompt, rest) = tokens.split_at(prefill.min(tokens.len()));
    let mut goes_on = true;
    engine.score_while(prompt, 0, |_, logits| {
        goes_on = each(logits);
        goes_on
    })?;
    engine.prepare([Bucket::holding(1, 1, Output::Token)])?;
    for (position, token) in (prompt.len()..).zip(rest.chunks(1)) {
        if !goes_on {
            break;
        }
        let part = StepPart { sequence: 0, tokens: token, wanted: 1, sampler: Sampler::GREEDY };
        let step = engine.step(&[part], Output::Token)?;
        let logits = engine.logits_later(&step)?.wait()?;
        if !logits.iter().all(|logit| logit.is_finite()) {
            return Err(Error::NonFinite { position });
        }
        goes_on = each(&logits);
    }
    Ok(())
}

//! The constraints that hold a reply to a grammar, or to a minimum length, while it is sampled.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use llguidance::api::{StopReason, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use strata_engine::Constraint;
use strata_models::{ChatFormat, Tokenizer};

use crate::Error;

/// The compiler recurses through a schema, and this is room for the deepest one within the limits.
const COMPILER_STACK_BYTES: usize = 96 << 20;
/// llguidance's own limits on the work for one token suit some 500 optional properties.
const STEP_LIMIT_FACTOR: usize = 16;
/// The longest that a client's own grammar may take for one token. Those limits count the parser's
/// items, which does not bound its time on a very ambiguous grammar.
const TOKEN_DEADLINE: Duration = Duration::from_secs(2);

/// Compiles grammars for one vocabulary.
pub struct GrammarCompiler(ParserFactory);

impl GrammarCompiler {
    /// Prepares the vocabulary for matching. Each of `stop_tokens` is below `vocabulary`.
    pub fn new(
        tokenizer: &Tokenizer,
        chat_format: Option<&ChatFormat>,
        vocabulary: usize,
        stop_tokens: &[u32],
    ) -> Result<Self, String> {
        let reads_as_text =
            |id| chat_format.map_or(!tokenizer.is_special(id), |format| format.reads_as_text(id));
        let token_bytes = |id: u32| match tokenizer.token_bytes(id) {
            bytes if stop_tokens.contains(&id) || !reads_as_text(id) => {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat()
            }
            // No text has this byte, and it would pass for the marker of a special token.
            [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
            bytes => bytes.to_vec(),
        };
        let words: Vec<_> = (0..vocabulary as u32).map(token_bytes).collect();
        let stop = *stop_tokens.first().ok_or("the model has no stop token to end it with")?;
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, stop), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(stop_tokens)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        limits.max_items_in_row *= STEP_LIMIT_FACTOR;
        limits.step_max_items *= STEP_LIMIT_FACTOR;
        limits.step_lexer_fuel *= STEP_LIMIT_FACTOR as u64;
        Ok(Self(factory))
    }

    /// Compiles a grammar. If the grammar is at fault, the error is [`Error::Input`].
    /// `has_deadline` holds each token to [`TOKEN_DEADLINE`].
    pub fn compile(&self, lark: &str, has_deadline: bool) -> crate::Result<GrammarConstraint> {
        thread::scope(|scope| {
            let thread = thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
            let compiler =
                thread.spawn_scoped(scope, || self.compile_here(lark.into(), has_deadline));
            let compiler =
                compiler.map_err(|why| Error::internal(format!("cannot start a thread: {why}")))?;
            let compiled =
                compiler.join().unwrap_or_else(|_| Err("the compiler has failed on it".into()));
            compiled.map_err(Error::Input)
        })
    }

    fn compile_here(&self, lark: String, has_deadline: bool) -> Result<GrammarConstraint, String> {
        let mut matcher = Matcher::new(self.0.create_parser(TopLevelGrammar::from_lark(lark)));
        if has_deadline {
            matcher = matcher.into_cancellable();
        }
        // A grammar that allows nothing is refused now, and not in the middle of a stream.
        before_deadline(&mut matcher, Matcher::compute_mask)?;
        Ok(GrammarConstraint(matcher))
    }
}

/// A compiled grammar, and how far a reply has come in it. It masks the tokens that cannot come
/// next.
pub struct GrammarConstraint(Matcher);

impl GrammarConstraint {
    /// Returns a copy for one reply, which advances independently of this one.
    pub fn fresh_copy(&self) -> Box<dyn Constraint> {
        Box::new(Self(self.0.deep_clone()))
    }
}

impl Constraint for GrammarConstraint {
    fn allow(&mut self, mask: &mut [u32]) -> Result<bool, String> {
        let allowed = before_deadline(&mut self.0, Matcher::compute_mask_or_eos)?;
        mask.iter_mut().zip(allowed.as_slice()).for_each(|(word, bits)| *word = *bits);
        Ok(true)
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        // Once it has stopped, only a stop token can come, which it would take for a fault.
        if self.0.is_stopped() {
            return Ok(());
        }
        before_deadline(&mut self.0, |matcher| matcher.consume_token(token))
    }
}

/// Does one token's `work`. If the matcher can be cancelled, it is once [`TOKEN_DEADLINE`] is past.
fn before_deadline<T, E: ToString>(
    matcher: &mut Matcher,
    work: impl FnOnce(&mut Matcher) -> Result<T, E>,
) -> Result<T, String> {
    let Some(handle) = matcher.cancellation_handle() else {
        return work(matcher).map_err(describe);
    };
    let (working, done) = mpsc::channel::<()>();
    let watchdog = thread::Builder::new().spawn(move || {
        if done.recv_timeout(TOKEN_DEADLINE) == Err(RecvTimeoutError::Timeout) {
            handle.cancel();
        }
    });
    watchdog.map_err(|why| format!("cannot start a thread: {why}"))?;
    let result = work(matcher);
    drop(working);
    if matcher.is_cancelled() {
        return Err(format!(
            "the grammar takes over {TOKEN_DEADLINE:?} for one token; make it less ambiguous, as \
             by not repeating what already repeats"
        ));
    }
    result.map_err(describe)
}

/// Returns the cause of one of llguidance's errors, without the parts that quote our grammar or
/// name its options, which the client has never seen.
fn describe(error: impl ToString) -> String {
    let message = error.to_string();
    let mut lines = message.lines();
    let first = lines.next().unwrap_or_default();
    if first == StopReason::NoExtensionBias.to_string() {
        return "no text fits the schema or the grammar from this point on, as when each option \
                refers back to it"
            .into();
    }
    // The pattern is on the next line, unless it has several, and the cause comes after it.
    if first.ends_with("regex parse error:")
        && let Some(quoted) = lines.next()
        && let Some(cause) = lines.find_map(|line| line.strip_prefix("error: "))
    {
        return match quoted.strip_prefix("    ") {
            Some(pattern) => format!("{cause}, in the pattern `{pattern}`"),
            None => format!("{cause}, in a pattern"),
        };
    }
    if first.contains("grammar.symbols.len()") {
        return "it has too many parts to compile".into();
    }
    if first.contains("'coerce_one_of'") {
        return "a value may fit several options of a `oneOf`; use `anyOf`".into();
    }
    let located = first.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    let cause = located.map_or(first, |(_, cause)| cause);
    cause.trim_start_matches("failed to compile JSON schema: ").into()
}

/// Forbids the stop tokens for the first tokens of a reply.
pub struct MinTokens {
    pub tokens: usize,
    pub stop_tokens: Vec<u32>,
    pub vocabulary: usize,
}

impl Constraint for MinTokens {
    fn allow(&mut self, mask: &mut [u32]) -> Result<bool, String> {
        if self.tokens == 0 {
            return Ok(false);
        }
        mask.fill(u32::MAX);
        let stops = self.stop_tokens.iter().map(|&id| id as usize);
        for id in stops.chain(self.vocabulary..32 * mask.len()) {
            mask[id / 32] &= !(1 << (id % 32));
        }
        Ok(true)
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        self.tokens = self.tokens.saturating_sub(1);
        Ok(())
    }
}

//! The constraints that hold a reply to a grammar, or to a minimum length, while it is sampled.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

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
/// The most that such a grammar may take for each token on average. Other replies wait meanwhile.
const MEAN_TOKEN_TIME: Duration = Duration::from_millis(100);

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
    /// `has_deadline` holds it to [`TOKEN_DEADLINE`] and [`MEAN_TOKEN_TIME`].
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
        let mut constraint = GrammarConstraint::new(matcher);
        // A grammar that allows nothing is refused now, and not in the middle of a stream.
        constraint.before_deadline(Matcher::compute_mask)?;
        Ok(constraint)
    }
}

/// A compiled grammar, and how far a reply has come in it. It masks the tokens that cannot come
/// next.
pub struct GrammarConstraint {
    matcher: Matcher,
    /// What the next token may take. Each token adds [`MEAN_TOKEN_TIME`] and spends its own time.
    time_left: Duration,
}

impl GrammarConstraint {
    fn new(matcher: Matcher) -> Self {
        Self { matcher, time_left: TOKEN_DEADLINE }
    }

    /// Returns a copy for one reply, which advances independently of this one.
    pub fn fresh_copy(&self) -> Box<dyn Constraint> {
        Box::new(Self::new(self.matcher.deep_clone()))
    }

    /// Does one token's `work`. If the matcher can be cancelled, it is when its time is up.
    fn before_deadline<T, E: ToString>(
        &mut self,
        work: impl FnOnce(&mut Matcher) -> Result<T, E>,
    ) -> Result<T, String> {
        let Some(handle) = self.matcher.cancellation_handle() else {
            return work(&mut self.matcher).map_err(describe);
        };
        let time_left = self.time_left;
        let (working, done) = mpsc::channel::<()>();
        let watchdog = thread::Builder::new().spawn(move || {
            if done.recv_timeout(time_left) == Err(RecvTimeoutError::Timeout) {
                handle.cancel();
            }
        });
        watchdog.map_err(|why| format!("cannot start a thread: {why}"))?;
        let started = Instant::now();
        let result = work(&mut self.matcher);
        drop(working);
        self.time_left = time_left.saturating_sub(started.elapsed());
        if self.matcher.is_cancelled() {
            return Err(format!(
                "the grammar takes over {TOKEN_DEADLINE:?} for one token, or {MEAN_TOKEN_TIME:?} \
                 on average; make it less ambiguous, as by not repeating what already repeats"
            ));
        }
        result.map_err(describe)
    }
}

impl Constraint for GrammarConstraint {
    fn allow(&mut self, mask: &mut [u32]) -> Result<bool, String> {
        self.time_left = TOKEN_DEADLINE.min(self.time_left + MEAN_TOKEN_TIME);
        let allowed = self.before_deadline(Matcher::compute_mask_or_eos)?;
        mask.iter_mut().zip(allowed.as_slice()).for_each(|(word, bits)| *word = *bits);
        Ok(true)
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        // Once it has stopped, only a stop token can come, which it would take for a fault.
        if self.matcher.is_stopped() {
            return Ok(());
        }
        self.before_deadline(|matcher| matcher.consume_token(token))
    }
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

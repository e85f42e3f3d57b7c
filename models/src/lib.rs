//! From a model's files to its graph, and from text to its tokens.
//!
//! [`Settings`] holds a model.toml. [`Checkpoint`] opens the weights that it names, and brings the
//! model's [`Tokenizer`] and [`ChatTemplate`] with it. Nothing here knows of a backend.
//!
//! ```no_run
//! use strata_core::decoder::{KvCacheShape, LOGITS, Step};
//! use strata_core::{Builder, DType};
//! use strata_models::{Chat, Checkpoint, Settings};
//!
//! let settings = Settings::for_model("hf:HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let model = Checkpoint::open(&settings.model, |_download| {})?;
//! let prompt = model.encode_chat(Chat::default().push("user", "Why is the sky blue?"))?;
//!
//! let g = Builder::new();
//! let cache = KvCacheShape { dtype: DType::F16, page_size: 16, pages: 64, pages_per_sequence: 64 };
//! g.output(LOGITS, model.logits(&g, &Step::declare(&g, cache)?)?)?;
//! # Ok::<(), strata_models::Error>(())
//! ```

mod chat;
mod checkpoint;
mod choices;
mod error;
mod families;
mod files;
mod generation;
mod graph_file;
mod settings;
mod table;
mod tokenizer;

pub use chat::{
    Chat, ChatTemplate, Demands, Dialect, Piece, Reasoning, ReplyParser, ToolChoice, Turn,
};
pub use checkpoint::Checkpoint;
pub use choices::{Amount, Draft, Residence, Size, Split};
pub use error::{Error, Result};
pub use families::{Forward, Hyperparameters};
pub use files::folder::Download;
pub use files::mapped::WeightFiles;
pub use files::text::{read_text, read_text_from, read_token_ids};
pub use generation::SamplingDefaults;
pub use graph_file::{GraphModel, PromptInput, export};
pub use settings::{GenerateSettings, ModelSettings, RuntimeSettings, Settings};
pub use table::HostTable;
pub use tokenizer::{TextStream, Tokenizer};

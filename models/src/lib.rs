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

mod checkpoint;
mod encoder;
mod error;
mod families;
mod formats;
mod host_input;
pub mod nn;
mod text;
mod vision;

pub use checkpoint::Checkpoint;
pub use encoder::{EncoderInput, EncoderModel, EncoderPipeline};
pub use error::{Error, Result};
pub use families::{Forward, Hyperparameters};
pub use formats::folder::{Download, Room};
#[cfg(feature = "download")]
pub use formats::hub::{CachedModel, cached_models, pull, remove_cached};
pub use formats::hub_name::hub_name;
pub use formats::mapped::WeightFiles;
pub use formats::model_toml::graph::{GraphModel, PromptInput, export};
pub use formats::model_toml::settings::{
    GenerateSettings, ModelSettings, RuntimeSettings, Settings,
};
pub use formats::model_toml::values::{Amount, Draft, Lora, Residence, Size, Split, VisionDevice};
pub use formats::text_file::{read_text, read_text_from, read_token_ids};
pub use host_input::{HOST_INPUT, HostInput};
pub use text::chat::{
    Chat, ChatFormat, ChatPrompt, ChatTemplate, Reasoning, ReplyConstraints, ReplyParser,
    ReplyPart, ToolChoice,
};
pub use text::fim::{FimFile, FimFormat};
pub use text::generation_config::SamplingDefaults;
pub use text::tokenizer::{TextStream, Tokenizer};
pub use vision::{EncodedPrompt, Image, ImageDigest, ImageSpan, Pixels, Vision};

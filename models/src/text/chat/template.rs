//! Renders a conversation with a model's chat template, and encodes the result.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::conversation::Chat;
use super::history::drop_empty_content;
use super::images::ChatImages;
use super::jinja::{self, JinjaTemplate, RenderError};
use super::special_tokens;
use crate::error::{Error, Result};
use crate::formats::text_file::read_text_up_to;
use crate::text::tokenizer::Tokenizer;
use crate::vision::EncodedPrompt;
use crate::vision::processor::ImageProcessor;

/// A model's Jinja chat template, rendered as Hugging Face transformers renders it.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    pub(super) default: JinjaTemplate,
    /// The template named `tool_use`, for chats with tools.
    pub(super) with_tools: Option<JinjaTemplate>,
    /// `bos_token` and the like.
    pub(super) named_tokens: BTreeMap<String, String>,
    /// Whether a message with calls and no text is encoded with null content, rather than empty.
    pub(super) needs_null_content: bool,
    /// What writes the images of a chat, for a model that sees.
    pub(crate) image_processor: Option<Arc<ImageProcessor>>,
}

impl ChatTemplate {
    /// Makes a template from its source; `name` is for messages. Faults in it show when it is
    /// rendered.
    pub fn new(name: &str, source: &str) -> Self {
        Self {
            default: JinjaTemplate::new(name, source),
            with_tools: None,
            named_tokens: BTreeMap::new(),
            needs_null_content: false,
            image_processor: None,
        }
    }

    pub(crate) fn read(path: &Path) -> Result<Self> {
        Ok(Self::new(&path.display().to_string(), &Self::read_source(path)?))
    }

    pub(crate) fn read_source(path: &Path) -> Result<String> {
        read_text_up_to(path, jinja::MAX_SOURCE_BYTES as u64)
    }

    pub(crate) fn with_tool_use(self, source: Option<&str>) -> Self {
        let name = format!("{} (tool_use)", self.default.name());
        Self { with_tools: source.map(|source| JinjaTemplate::new(&name, source)), ..self }
    }

    pub(crate) fn with_named_tokens(self, named_tokens: BTreeMap<String, String>) -> Self {
        Self { named_tokens, ..self }
    }

    /// Returns the Jinja source of the template for chats without tools.
    pub fn source(&self) -> &str {
        self.default.source()
    }

    /// Returns the prompt as text.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        Ok(self.jinja_template(chat).render(&self.named_tokens, &self.context(chat))?)
    }

    /// Returns the prompt as token ids. Only the template can write a special token: one that is
    /// typed in a message stays text. If a GGUF asks for BOS and the template has none, it is
    /// added.
    pub fn encode(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        Ok(self.encode_with_images(chat, tokenizer)?.tokens)
    }

    /// Returns the ids that [`Self::encode`] gives, and the places of the chat's images among them.
    pub fn encode_with_images(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<EncodedPrompt> {
        Ok(self.try_encode(chat, tokenizer, false)?)
    }

    /// Encodes a chat as [`Self::encode`] does. With `continues_last_message`, the prompt ends with
    /// the last message's text.
    pub(super) fn try_encode(
        &self,
        chat: &Chat,
        tokenizer: &Tokenizer,
        continues_last_message: bool,
    ) -> Result<EncodedPrompt, RenderError> {
        const CUT: &str = "\u{fffc}cut\u{fffc}";
        let jinja_template = self.jinja_template(chat);
        let mut context = self.context(chat);
        let placeholders =
            special_tokens::escape(tokenizer, &mut context, jinja_template.source())?;
        context[jinja::UNESCAPED] = placeholders.keys().collect::<String>().into();
        if continues_last_message {
            context["add_generation_prompt"] = false.into();
            if let Some(last) = context["messages"].as_array_mut().and_then(|all| all.last_mut())
                && let Some(Value::String(content)) = last.get_mut("content")
            {
                content.push_str(CUT);
            }
        }
        if self.needs_null_content {
            context["messages"].as_array_mut().into_iter().flatten().for_each(drop_empty_content);
        }
        let images = match &self.image_processor {
            _ if chat.images.is_empty() => None,
            Some(processor) => Some(ChatImages::new(processor, &chat.images)),
            None => return Err(Error::invalid("chat", "the model takes no images").into()),
        };
        let render = |context: &Value| jinja_template.render(&self.named_tokens, context);
        let with_parts =
            images.as_ref().and_then(|x| x.render_as_parts(&context, |x| render(x).ok()));
        let mut prompt = with_parts.map_or_else(|| render(&context), Ok)?;
        if continues_last_message {
            let problem = "the template leaves the last message out, so it cannot be continued";
            let end = prompt.rfind(CUT).ok_or(Error::invalid("chat", problem))?;
            prompt.truncate(end);
        }
        let restore = |character| placeholders.get(&character).copied().unwrap_or(character);
        Ok(match images {
            Some(images) => images.encode(&prompt, tokenizer, restore)?,
            None => tokenizer.encode_chat(&prompt, restore)?.into(),
        })
    }

    fn context(&self, chat: &Chat) -> Value {
        let mut context = chat.context();
        if !chat.variables.contains_key("reasoning_effort")
            && let Some(name) = chat.reasoning.and_then(|level| self.effort_name(chat, level))
        {
            context["reasoning_effort"] = name.into();
        }
        context
    }

    pub(super) fn jinja_template(&self, chat: &Chat) -> &JinjaTemplate {
        self.with_tools.as_ref().filter(|_| !chat.tools.is_empty()).unwrap_or(&self.default)
    }
}

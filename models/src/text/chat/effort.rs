//! Finds the name under which a template takes a reasoning effort.

use serde_json::json;

use super::{Chat, ChatTemplate, Reasoning};

impl ChatTemplate {
    /// Returns the value for `reasoning_effort`, or `None` if the template refuses every name.
    pub(super) fn effort_name(&self, chat: &Chat, reasoning: Reasoning) -> Option<&'static str> {
        let (usual, nearest_first): (_, &[_]) = match reasoning {
            // Most models that take an effort cannot stop thinking.
            Reasoning::Off => ("low", &["none", "no_think", "off", "minimal", "low", "medium"]),
            Reasoning::Low => ("low", &["low", "minimal", "medium", "high"]),
            Reasoning::Medium => ("medium", &["medium", "high", "low", "xhigh", "max"]),
            Reasoning::High => ("high", &["high", "xhigh", "max", "medium", "low"]),
        };
        let jinja_template = self.jinja_template(chat);
        let accepts = |name: Option<&str>| {
            let mut context = Chat::default().push("user", "Hello.").context();
            context["enable_thinking"] = json!(reasoning != Reasoning::Off);
            if let Some(name) = name {
                context["reasoning_effort"] = name.into();
            }
            jinja_template.render(&self.named_tokens, &context).is_ok()
        };
        let checks_names = jinja_template.source().contains("reasoning_effort")
            && !accepts(Some("no such effort"))
            && accepts(None);
        if !checks_names {
            return Some(usual);
        }
        nearest_first.iter().copied().find(|&name| accepts(Some(name)))
    }
}

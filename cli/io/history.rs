//! Keeps what was typed in `chat` for later chats. The editor gives the file the mode 0600.

use std::path::PathBuf;
use std::{env, fs};

use rustyline::DefaultEditor;

/// The file that holds the history. It is `None` if the history is not kept.
pub struct HistoryFile(Option<PathBuf>);

impl HistoryFile {
    /// Takes the file that `STRATA_HISTORY` names, or none if that is `off` or empty.
    pub fn from_env() -> Self {
        let usual = || dirs::state_dir().or_else(dirs::data_local_dir);
        Self(match env::var_os("STRATA_HISTORY") {
            Some(value) if value.is_empty() || value == "off" => None,
            Some(file) => Some(file.into()),
            None => usual().map(|folder| folder.join("strata-graph").join("history")),
        })
    }

    pub fn load(&mut self, editor: &mut DefaultEditor) {
        self.attempt(|file| if file.exists() { editor.load_history(file) } else { Ok(()) });
    }

    /// Adds the editor's new entries. Other chats may be adding theirs.
    pub fn append(&mut self, editor: &mut DefaultEditor) {
        self.attempt(|file| {
            file.parent().map_or(Ok(()), fs::create_dir_all)?;
            editor.append_history(file)
        });
    }

    /// Gives the file up after a failure, which should not cost a person the chat.
    fn attempt(&mut self, work: impl FnOnce(&PathBuf) -> rustyline::Result<()>) {
        if let Some(file) = &self.0
            && let Err(error) = work(file)
        {
            tracing::warn!("cannot keep the history in {}: {error}", file.display());
            self.0 = None;
        }
    }
}

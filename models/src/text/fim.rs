//! Fill-in-the-middle (FIM): the prompt with which a code model writes what goes between two texts.

use crate::error::Result;
use crate::text::tokenizer::Tokenizer;

/// The names of the tokens before the prefix, the suffix and the middle, in each known vocabulary.
const MARKERS: [[&str; 3]; 7] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
    ["<PRE>", "<SUF>", "<MID>"],
];
const REPOSITORY: [&str; 4] = ["<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>"];
const FILE_SEPARATOR: [&str; 2] = ["<|file_sep|>", "<file_sep>"];
const ENDINGS: [&str; 5] = ["<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", "<|endoftext|>"];
// llama.cpp writes these three, so its clients get the completions that they are used to.
const REPOSITORY_NAME: &str = "myproject\n";
const CURRENT_FILE_NAME: &str = "filename\n";
const SNIPPET_SEPARATOR: &str = "\n\n--- snippet ---\n\n";

/// Another file, or a part of one, that the model sees before the text to fill in.
#[derive(Clone, Debug)]
pub struct FimFile {
    /// Its path, which the model sees if it has a token that separates files.
    pub name: String,
    /// Its contents.
    pub text: String,
}

/// The FIM tokens of a vocabulary.
#[derive(Clone, Debug)]
pub struct FimFormat {
    tokenizer: Tokenizer,
    /// The tokens before the prefix, the suffix and the middle.
    markers: [u32; 3],
    repository: Option<u32>,
    file_separator: Option<u32>,
}

impl FimFormat {
    /// Finds the tokens by their names. Returns `None` if the vocabulary has none.
    pub fn of(tokenizer: &Tokenizer) -> Option<Self> {
        let id = |name: &str| tokenizer.token_id(name);
        Some(Self {
            tokenizer: tokenizer.clone(),
            markers: MARKERS.iter().find_map(|[a, b, c]| Some([id(a)?, id(b)?, id(c)?]))?,
            repository: REPOSITORY.into_iter().find_map(id),
            file_separator: FILE_SEPARATOR.into_iter().find_map(id),
        })
    }

    /// Returns the tokens that end a middle, beside the model's usual stop tokens.
    pub fn stop_tokens(&self) -> impl Iterator<Item = u32> {
        let endings = ENDINGS.into_iter().filter_map(|name| self.tokenizer.token_id(name));
        endings.chain(self.markers).chain(self.repository).chain(self.file_separator)
    }

    /// Returns the prompt for what goes between `prefix` and `suffix`.
    pub fn prompt(&self, prefix: &str, suffix: &str) -> Result<Vec<u32>> {
        let [opening, _] = self.tokenizer.surrounding_tokens()?;
        Ok([opening, self.gap(&self.encode(prefix)?, &self.encode(suffix)?)].concat())
    }

    /// Returns a prompt that shows `files` first, and whether anything was left out to keep it
    /// within `room` tokens. The earliest files go first, and then the text furthest from the gap.
    pub fn prompt_within(
        &self,
        prefix: &str,
        suffix: &str,
        files: &[FimFile],
        room: usize,
    ) -> Result<(Vec<u32>, bool)> {
        let [mut opening, _] = self.tokenizer.surrounding_tokens()?;
        opening.extend(self.heading(self.repository, REPOSITORY_NAME)?);
        let current = self.heading(self.file_separator, CURRENT_FILE_NAME)?;
        let mut room = room.saturating_sub(opening.len() + current.len() + self.markers.len());

        let prefix = self.encode(prefix)?;
        let suffix = self.encode(suffix)?;
        // Where both are long, the prefix gets three quarters.
        let suffix_len = suffix.len().min(room.saturating_sub(prefix.len()).max(room / 4));
        let prefix_len = prefix.len().min(room - suffix_len);
        room -= prefix_len + suffix_len;

        let mut parts =
            vec![self.gap(&prefix[prefix.len() - prefix_len..], &suffix[..suffix_len]), current];
        let mut is_cut = prefix_len < prefix.len() || suffix_len < suffix.len();
        for file in files.iter().rev() {
            let tokens = self.file(file)?;
            if tokens.len() > room {
                is_cut = true;
                break;
            }
            room -= tokens.len();
            parts.push(tokens);
        }
        opening.extend(parts.into_iter().rev().flatten());
        Ok((opening, is_cut))
    }

    fn gap(&self, prefix: &[u32], suffix: &[u32]) -> Vec<u32> {
        let [before_prefix, before_suffix, before_middle] = self.markers;
        [&[before_prefix], prefix, &[before_suffix], suffix, &[before_middle]].concat()
    }

    fn file(&self, file: &FimFile) -> Result<Vec<u32>> {
        let heading = match self.file_separator {
            Some(_) => self.heading(self.file_separator, &format!("{}\n", file.name))?,
            None => self.encode(SNIPPET_SEPARATOR)?,
        };
        Ok([heading, self.encode(&file.text)?].concat())
    }

    /// Returns a marker and the line after it, or nothing if the model lacks that marker.
    fn heading(&self, marker: Option<u32>, line: &str) -> Result<Vec<u32>> {
        marker.map_or(Ok(Vec::new()), |marker| Ok([vec![marker], self.encode(line)?].concat()))
    }

    /// Encodes source code, in which the name of a marker is only text.
    fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let markers = Vec::from_iter(self.stop_tokens());
        let mut tokens = Vec::new();
        for id in self.tokenizer.encode_piece(text, false)? {
            if !markers.contains(&id) {
                tokens.push(id);
                continue;
            }
            // Some vocabularies do not count their markers as special. Half a name matches none.
            let name = String::from_utf8_lossy(self.tokenizer.token_bytes(id));
            let (start, end) = name.split_at(name.floor_char_boundary(name.len() / 2));
            tokens.extend(self.tokenizer.encode_piece(start, false)?);
            tokens.extend(self.tokenizer.encode_piece(end, false)?);
        }
        Ok(tokens)
    }
}

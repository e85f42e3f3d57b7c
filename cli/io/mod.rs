//! The command's input and output.
//!
//! [`console`] writes results, warnings and progress, and [`kernel_progress`] that of a first start.
//! [`terminal`] reads typed lines, [`stdin`] piped text, and [`interrupt`] handles Ctrl-C. [`npy`]
//! and [`npy_rows`] read and write NumPy files. For `chat`, [`chat_input`] finds commands,
//! [`history`] keeps what was typed, [`reasoning`] dims reasoning, and [`saved_chat`] reads and
//! writes conversations.

pub mod chat_input;
pub mod console;
pub mod history;
pub mod interrupt;
pub mod kernel_progress;
pub mod npy;
pub mod npy_rows;
pub mod reasoning;
pub mod saved_chat;
pub mod stdin;
pub mod terminal;

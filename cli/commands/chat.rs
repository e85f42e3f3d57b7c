//! `chat`: holds a conversation, a line at a time.

use std::io;

use strata_graph::{Chat, ErrorKind};

use crate::args::{ModelArgs, ReplyArgs, SamplingArgs};
use crate::failure::{Failure, Result};
use crate::io::console::note;
use crate::io::terminal::Terminal;
use crate::{load, reply};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
}

pub fn main(args: Args) -> Result {
    let mut settings = args.model.settings()?;
    args.reply.apply(&mut settings);
    args.sampling.apply(&mut settings)?;
    let mut terminal = Terminal::open()?;
    let mut model = load::model(settings)?;
    let mut chat = Chat::default();
    // A model that cannot chat is refused now, and not after the user has typed.
    model.encode(&*Chat::default().push("user", "Hello"))?;
    if terminal.is_some() {
        note("Ctrl-C stops a reply, /clear starts again, and Ctrl-D ends the chat.");
    }
    let given_seed = model.settings_mut().seed;
    for number in 1.. {
        let line =
            terminal.as_mut().map_or_else(|| read_piped_line(number), Terminal::read_line)?;
        let Some(line) = line else { break };
        match line.trim() {
            "" => {}
            "/clear" => {
                chat.messages.clear();
                model.settings_mut().seed = given_seed;
            }
            _ => {
                chat.push("user", &line);
                match reply::show(&mut model, (&chat).into(), &args.model, None) {
                    Ok(reply) => _ = chat.push("assistant", &reply.text),
                    // A message that is too long should not cost a person the conversation.
                    Err(Failure::Error(ErrorKind::Input, why)) if terminal.is_some() => {
                        chat.messages.pop();
                        note(format_args!("error: {why}\n  /clear starts again"));
                    }
                    Err(failure) => return Err(failure),
                }
            }
        }
    }
    Ok(())
}

fn read_piped_line(number: usize) -> Result<Option<String>> {
    let line = io::stdin().lines().next().transpose();
    let line = line.map_err(|error| Failure::input(format!("stdin: line {number}: {error}")))?;
    Ok(line.map(|line| line.trim_start_matches('\u{feff}').to_owned()))
}

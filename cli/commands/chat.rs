//! `chat`: holds a conversation, a message at a time.

use std::io;
use std::path::Path;

use strata_graph::{Chat, ErrorKind, Finish, Image, Model};

use crate::args::{ModelArgs, ReplyArgs, SamplingArgs};
use crate::failure::{Failure, Result};
use crate::io::chat_input::{HELP, Input, command_like};
use crate::io::console::note;
use crate::io::reasoning::ReasoningStyle;
use crate::io::saved_chat;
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
    let terminal = Terminal::open()?;
    let model = load::model(settings.clone())?;
    // A model that cannot chat is refused now, and not after the user has typed.
    model.encode(&*Chat::default().push("user", "Hello"))?;
    let style = match terminal.is_some() && !args.model.json {
        true => ReasoningStyle::for_stdout(model.checkpoint()),
        false => None,
    };
    let mut conversation = Conversation {
        model,
        args: args.model,
        style,
        given_seed: settings.generate.seed,
        chat: Chat::default(),
        attached: Vec::new(),
        refused: None,
        is_full: false,
    };
    conversation.clear();
    match terminal {
        Some(terminal) => conversation.hold_on(terminal),
        None => conversation.hold_on_pipe(),
    }
}

/// A model, and what has been said to it.
struct Conversation {
    model: Model,
    args: ModelArgs,
    style: Option<ReasoningStyle>,
    given_seed: Option<u64>,
    chat: Chat,
    /// The images for the next message.
    attached: Vec<Image>,
    /// The latest message and its images, if it got no reply. `/retry` sends it again.
    refused: Option<(String, Vec<Image>)>,
    /// Whether the end of the context has cut a reply short, and the user is yet to be told.
    is_full: bool,
}

impl Conversation {
    fn hold_on_pipe(&mut self) -> Result {
        for number in 1.. {
            let Some(line) = read_piped_line(number)? else { break };
            match line.trim() {
                "" => {}
                "/clear" => self.clear(),
                command if command.starts_with("/image ") => self.act_on(Input::parse(line)?)?,
                _ => self.send(line)?,
            }
        }
        Ok(())
    }

    fn hold_on(&mut self, mut terminal: Terminal) -> Result {
        note("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D ends the chat.");
        while let Some(text) = terminal.read_message()? {
            let done = match Input::parse(text) {
                Ok(Input::Bye) => break,
                input => input.and_then(|input| self.act_on(input)),
            };
            match done {
                // A mistake should not cost a person the conversation.
                Err(Failure::Error(ErrorKind::Input, why)) => note(format_args!("error: {why}")),
                done => done?,
            }
            if std::mem::take(&mut self.is_full) {
                note("/drop forgets the oldest turns, and /retry then answers again.");
            }
        }
        Ok(())
    }

    fn act_on(&mut self, input: Input) -> Result {
        match input {
            Input::Blank | Input::Bye => {}
            Input::Help => note(HELP),
            Input::Clear => self.clear(),
            Input::Drop => self.drop_oldest_turns()?,
            Input::Retry => self.retry().map_err(|failure| self.with_way_on(failure))?,
            Input::Message(text) => {
                if let Some(word) = command_like(&text) {
                    note(format_args!("`{word}` goes to the model as text; see /help"));
                }
                self.send(text).map_err(|failure| self.with_way_on(failure))?
            }
            Input::Image(path) => self.attach(&path)?,
            Input::Load(path) => self.load(&path)?,
            Input::Save(path) => {
                saved_chat::write(&path, &self.chat)?;
                let count = self.chat.messages.len();
                note(format_args!("saved {count} messages to {}", path.display()));
            }
        }
        Ok(())
    }

    fn clear(&mut self) {
        self.chat = self.chat_of(Chat::default());
        self.attached.clear();
        self.refused = None;
        self.model.settings_mut().seed = self.given_seed;
    }

    /// Returns a chat with the settings' effort, and their system message if it has none.
    fn chat_of(&mut self, mut chat: Chat) -> Chat {
        let settings = self.model.settings_mut();
        let has_system = chat.messages.first().is_some_and(|first| first["role"] == "system");
        chat.reasoning = settings.reasoning;
        if let Some(system) = settings.system.as_ref().filter(|_| !has_system) {
            chat.push("system", system).messages.rotate_right(1);
        }
        chat
    }

    fn attach(&mut self, path: &Path) -> Result {
        self.model.checkpoint().vision()?;
        self.attached.push(Image::open(path)?);
        note(format_args!("{} goes with the next message", path.display()));
        Ok(())
    }

    fn send(&mut self, message: String) -> Result {
        let images = std::mem::take(&mut self.attached);
        self.send_with(message, images)
    }

    fn send_with(&mut self, message: String, images: Vec<Image>) -> Result {
        let mut chat = self.chat.clone();
        chat.push_with_images("user", &images, &message);
        self.refused = Some((message, images));
        self.answer(&mut chat)?;
        self.refused = None;
        self.chat = chat;
        Ok(())
    }

    /// Shows the reply to `chat`, and appends it.
    fn answer(&mut self, chat: &mut Chat) -> Result<Finish> {
        let printer = self.style.as_ref().and_then(|style| style.printer(chat));
        let reply = reply::show(&mut self.model, (&*chat).into(), &self.args, None, printer)?;
        chat.push("assistant", &reply.text);
        self.is_full = reply.fills_context;
        Ok(reply.finish)
    }

    /// Answers the latest message again. The earlier reply stays unless the new one is completed.
    fn retry(&mut self) -> Result {
        if let Some((message, images)) = self.refused.take() {
            return self.send_with(message, images);
        }
        let latest = self.turn_starts().pop();
        let latest = latest.ok_or_else(|| Failure::input("there is no message to answer again"))?;
        let mut chat = self.chat.clone();
        chat.messages.truncate(latest + 1);
        // The same seed would give the same reply.
        let seed = self.model.settings_mut().seed;
        self.model.settings_mut().seed = seed.map(|seed| seed.wrapping_add(1));
        match self.answer(&mut chat) {
            Ok(Finish::Cancelled) => note("the earlier reply is kept"),
            Ok(_) => self.chat = chat,
            Err(failure) => {
                self.model.settings_mut().seed = seed;
                return Err(failure);
            }
        }
        Ok(())
    }

    /// Forgets the older half of the turns. The system message and the latest message stay.
    fn drop_oldest_turns(&mut self) -> Result {
        let mut starts = self.turn_starts();
        starts.extend(self.refused.as_ref().map(|_| self.chat.messages.len()));
        let count = starts.len() / 2;
        if count == 0 {
            return Err(Failure::input("there is no earlier turn to drop; /clear starts again"));
        }
        let Chat { messages, images, .. } = &mut self.chat;
        messages.drain(starts[0]..starts[count]);
        let texts = Vec::from_iter(messages.iter().filter_map(|x| x["content"].as_str()));
        images.retain(|image| texts.iter().any(|text| text.contains(&image.marker())));
        note(format_args!("dropped the oldest {count} of {} turns", starts.len()));
        Ok(())
    }

    /// Returns the index of each of the user's messages.
    fn turn_starts(&self) -> Vec<usize> {
        let messages = &self.chat.messages;
        (0..messages.len()).filter(|&index| messages[index]["role"] == "user").collect()
    }

    fn load(&mut self, path: &Path) -> Result {
        let chat = self.chat_of(saved_chat::read(path)?);
        // Messages that the template refuses must not replace a conversation that works.
        let mut next = chat.clone();
        if chat.messages.last().is_none_or(|last| last["role"] != "user") {
            next.push("user", "Hello");
        }
        self.model.encode(&next)?;
        note(format_args!("loaded {} messages from {}", chat.messages.len(), path.display()));
        self.clear();
        self.chat = chat;
        Ok(())
    }

    /// Adds the way on to the error of a prompt that the context cannot hold.
    fn with_way_on(&self, failure: Failure) -> Failure {
        let advice = match self.turn_starts().len() + usize::from(self.refused.is_some()) {
            0 | 1 => "shorten the message, or start again with a larger --context",
            _ => "/drop forgets the oldest turns, and /retry then sends the message again",
        };
        match failure {
            Failure::Error(ErrorKind::Input, why) if why.contains("context") => {
                Failure::input(format!("{why}\n  {advice}"))
            }
            failure => failure,
        }
    }
}

fn read_piped_line(number: usize) -> Result<Option<String>> {
    let line = io::stdin().lines().next().transpose();
    let line = line.map_err(|error| Failure::input(format!("stdin: line {number}: {error}")))?;
    Ok(line.map(|line| line.trim_start_matches('\u{feff}').to_owned()))
}

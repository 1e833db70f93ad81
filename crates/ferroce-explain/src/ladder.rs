//! The ladder diagram of a conversation: its start and its end, if it is long.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use ferroce_wire::{Header, Psn};

use crate::conversation::Side;
use crate::packet::Packet;
use crate::words;

const FIRST_RUNGS: usize = 28;
const LAST_RUNGS: usize = 12;

#[derive(Default)]
pub struct Ladder {
    first: Vec<Rung>,
    last: VecDeque<Rung>,
    omitted: u64,
}

struct Rung {
    time: Duration,
    from: Side,
    content: Content,
}

enum Content {
    Management(&'static str, String),
    /// Consecutive packets of one message.
    Message {
        header: Header,
        bytes: u64,
        next: Psn,
        repeated: bool,
    },
}

impl Ladder {
    pub fn add_management(&mut self, time: Duration, from: Side, name: &'static str, text: String) {
        self.push(Rung { time, from, content: Content::Management(name, text) });
    }

    pub fn add_packet(&mut self, packet: &Packet, from: Side, repeated: bool) {
        let (new, length) = (&packet.header, u64::from(packet.length));
        if let Some(rung) = self.last.back_mut().or(self.first.last_mut())
            && let Content::Message { header, bytes, next, .. } = &mut rung.content
            && (rung.from, header.operation, *next) == (from, new.operation, new.psn)
            && !header.last
        {
            (header.last, header.tag, *next) = (new.last, new.tag, new.psn.after(1));
            *bytes += length;
            return;
        }
        let next = new.psn.after(1);
        let content = Content::Message { header: *new, bytes: length, next, repeated };
        self.push(Rung { time: packet.at.time, from, content });
    }

    fn push(&mut self, rung: Rung) {
        if self.first.len() < FIRST_RUNGS {
            return self.first.push(rung);
        }
        if self.last.len() == LAST_RUNGS {
            self.last.pop_front();
            self.omitted += 1;
        }
        self.last.push_back(rung);
    }
}

impl fmt::Display for Ladder {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.first.iter().try_for_each(|rung| rung.fmt(out))?;
        if self.omitted > 0 {
            writeln!(out, "{:12}  :{:^22}:", "", format!("{} more", self.omitted))?;
        }
        self.last.iter().try_for_each(|rung| rung.fmt(out))
    }
}

impl fmt::Display for Rung {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, details) = match &self.content {
            Content::Management(name, text) => (*name, text.clone()),
            Content::Message { header, bytes, repeated, .. } => {
                let (name, details) = words::message(header, *bytes);
                (name, details + if *repeated { ", again" } else { "" })
            }
        };
        let (left, right) = if self.from == Side::Left { ('-', '>') } else { ('<', '-') };
        let (time, name) = (self.time.as_secs_f64(), format!(" {name} "));
        writeln!(
            out,
            "{}",
            format!("{time:12.6}  |{left}{name:-^20}{right}|  {details}").trim_end()
        )
    }
}

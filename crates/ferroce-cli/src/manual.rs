//! `ferroce completions` and `ferroce man`, both made from the command's own help.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Command;
use clap_mangen::Man;

use crate::backend::{Outcome, conclude};

#[derive(clap::Args)]
pub struct Completions {
    /// The shell to complete in
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn execute(self, mut command: Command) -> ExitCode {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "ferroce", &mut script);
        conclude("completions", io::stdout().write_all(&script).map_err(Into::into))
    }
}

pub fn print_page(command: Command) -> ExitCode {
    conclude("man", write_page(command, &mut io::stdout().lock()))
}

/// One page for all commands, with the global options once.
fn write_page(command: Command, out: &mut impl Write) -> Outcome {
    let page = Man::new(command.clone());
    page.render_title(out)?;
    page.render_name_section(out)?;
    page.render_synopsis_section(out)?;
    page.render_options_section(out)?;
    for subcommand in command.get_subcommands() {
        let name = subcommand.get_name();
        let page = Man::new(subcommand.clone().bin_name(format!("ferroce {name}")));
        let mut text = Vec::new();
        page.render_synopsis_section(&mut text)?;
        text.extend(b".PP\n");
        page.render_description_section(&mut text)?;
        page.render_options_section(&mut text)?;
        writeln!(out, ".SH \"FERROCE {}\"", name.to_uppercase())?;
        for line in String::from_utf8(text)?.lines().filter(|line| !line.starts_with(".SH")) {
            writeln!(out, "{line}")?;
        }
    }
    Ok(page.render_version_section(out)?)
}

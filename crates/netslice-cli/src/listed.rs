//! The subcommands of the tools in [`netslice_apps::TOOLS`].

use clap::error::ErrorKind;
use clap::{ArgMatches, Command};
use netslice_apps::TOOLS;
use netslice_apps::tool::ToolEntry;

/// One of those tools, with its parsed command line.
pub struct ListedTool {
    entry: &'static ToolEntry,
    matches: ArgMatches,
}

impl ListedTool {
    pub fn run(&self) -> netslice::Result<()> {
        self.entry.run(&self.matches)
    }
}

fn find(name: &str) -> Option<&'static ToolEntry> {
    TOOLS.iter().find(|entry| entry.name() == name)
}

impl clap::Subcommand for ListedTool {
    fn augment_subcommands(command: Command) -> Command {
        command.subcommands(TOOLS.iter().map(ToolEntry::command))
    }

    fn augment_subcommands_for_update(command: Command) -> Command {
        Self::augment_subcommands(command)
    }

    fn has_subcommand(name: &str) -> bool {
        find(name).is_some()
    }
}

impl clap::FromArgMatches for ListedTool {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let (name, matches) =
            matches.subcommand().ok_or_else(|| clap::Error::new(ErrorKind::MissingSubcommand))?;
        let entry = find(name).ok_or_else(|| clap::Error::new(ErrorKind::InvalidSubcommand))?;
        Ok(ListedTool { entry, matches: matches.clone() })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

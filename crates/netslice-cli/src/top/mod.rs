//! `netslice top`

mod advice;
mod keyboard;
mod repair;
mod screen;

pub use screen::totals;

use netslice::control::Instance;
use netslice::{Error, Result, cli, units};
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub struct Args {
    /// The running tool, by name or process ID [default: the only one]
    #[arg(long, short, value_name = "NAME")]
    instance: Option<String>,

    /// The time between two screens
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = units::seconds)]
    interval: Duration,

    /// Stop after this many screens
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u64>,
}

pub fn run(Args { instance, interval, count }: Args) -> Result<()> {
    if interval < Duration::from_millis(10) {
        return Err(Error::new("--interval", "too short").fix("use 10ms or more"));
    }
    let instance = Instance::find(instance.as_deref())?;
    let mut out = std::io::stdout().lock();
    let mut before = instance.stats()?;
    cli::catch_signals()?;
    let keyboard = out.is_terminal().then(keyboard::Keyboard::take).flatten();
    for _ in 0..count.unwrap_or(u64::MAX) {
        let started = Instant::now();
        while let Some(left) = interval.checked_sub(started.elapsed()) {
            if cli::interrupted() {
                return Ok(());
            }
            let pause = left.min(Duration::from_millis(50));
            match &keyboard {
                Some(keyboard) if keyboard.says_quit(pause) => return Ok(()),
                Some(_) => {}
                None => std::thread::sleep(pause),
            }
        }
        let now = instance.stats()?;
        let text = netslice::printable(screen::rates(&instance, &before, &now));
        let text = fit_to_terminal(&text);
        // On a terminal the last screen is overwritten line by line, so that nothing flickers.
        let shown = if out.is_terminal() && count != Some(1) {
            write!(out, "\x1b[H{}\x1b[K\n\x1b[J", text.replace('\n', "\x1b[K\n"))
        } else {
            writeln!(out, "{text}\n")
        };
        if shown.and_then(|()| out.flush()).is_err() {
            break;
        }
        before = now;
    }
    Ok(())
}

/// Wraps the lines that are too long for the terminal, or without one for 80 columns.
fn fit_to_terminal(text: &str) -> String {
    let columns = rustix::termios::tcgetwinsize(std::io::stdout()).map_or(0, |size| size.ws_col);
    let options = textwrap::Options::new(if columns == 0 { 80 } else { columns.into() });
    let options =
        options.subsequent_indent("    ").word_splitter(textwrap::WordSplitter::NoHyphenation);
    text.lines().map(|line| textwrap::fill(line, &options)).collect::<Vec<_>>().join("\n")
}

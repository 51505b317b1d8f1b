//! `netslice ids`

use netslice::cli::Flags;
use netslice::{Error, PortSpec, Result};
use netslice_apps::ids::{IdsService, Mode, Rules, Settings, load_rules};

#[derive(clap::Args)]
pub struct Args {
    /// One port to watch, such as eth0 or pcap:FILE, or two to sit between
    #[arg(value_name = "PORT", num_args = 1..=2, required_unless_present = "check")]
    ports: Vec<PortSpec>,

    /// Only read the rules, and list those that are skipped
    #[arg(long)]
    check: bool,

    #[command(flatten)]
    settings: Settings,

    #[command(flatten)]
    flags: Flags,
}

pub fn run(Args { ports, check, mut settings, flags }: Args) -> Result<()> {
    netslice::cli::start_log(flags.quiet);
    let rules = load_rules(&settings)?;
    if check {
        return print_check(&rules, flags.json);
    }
    settings.mode = match &ports[..] {
        [only] if only.device().or(only.tap()).is_some() => Mode::Watch,
        [_] => Mode::Offline,
        _ => Mode::Inline,
    };
    let service = IdsService::new(&rules, settings)?;
    // The service has compiled the rules, so their parsed form need not stay in memory.
    drop(rules);
    let finished = flags.run_graph(service.ids().graph(&ports)?.service("ids", service))?;
    for (_, service) in finished.services::<IdsService>() {
        flags.report(&finished, service.report())?;
    }
    Ok(())
}

/// Prints the rules that are skipped, and the counts. Fails if no rule can be used.
fn print_check(rules: &Rules, as_json: bool) -> Result<()> {
    if as_json {
        let report = serde_json::json!({
            "rules_loaded": rules.loaded(),
            "rules_skipped": rules.skipped().len(),
            "skipped": rules.skipped(),
        });
        show!("{report}");
    } else {
        for skipped in rules.skipped() {
            show!("{skipped}");
        }
        show!("{rules}");
    }
    if rules.loaded() == 0 {
        return Err(Error::new("the rules", "none can be used"));
    }
    Ok(())
}

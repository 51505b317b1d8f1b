//! The gateway's and the detector's stages, named in a graph's file.

use crate::ids::{events, site_with_capture};
use crate::support::*;
use crate::tunnels::*;
use netslice_lab::{Process, Sites};
use std::{fs, io};

fn stages(kinds: &[&str]) -> String {
    kinds.iter().map(|kind| format!("stages.{kind}.type = '{kind}'\n")).collect()
}

fn detector(links: &str) -> String {
    let stages = stages(&["decode", "reassemble", "detect", "log", "count"]);
    format!(
        "links = [{links}, 'decode.1 -> log']\nports.in = 'pcap:FOLDERin.pcap'\n{stages}\
         [services.ids]\ntype = 'ids'\nmode = 'offline'\nrules = 'a.rules'\nalerts = 'eve'\n"
    )
}

const CHAIN: &str = "'in -> count -> decode -> reassemble -> detect -> log'";

#[test]
fn a_graph_names_the_detectors_stages() -> Test {
    let site = site_with_capture()?;
    fs::write(site.path("g.toml"), detector(CHAIN).replace("FOLDER", &site.path("")))?;
    assert_has(&site.run("run $g.toml --check")?.success()?.stdout, "the graph is valid");
    assert!(fs::metadata(site.path("eve")).is_err());
    let report = site.start("run $g.toml --mapping detect:replicas=3")?.wait()?.json()?;
    assert_eq!(report["detectors"]["ids"]["alerts_written"], 600);
    assert_eq!((report["received"].as_u64(), events(&site.path("eve")).len()), (Some(1800), 600));
    Ok(())
}

#[test]
fn a_service_and_its_stages_must_fit() -> Test {
    let site = site_with_capture()?;
    let whole = detector(CHAIN).replace("FOLDER", &site.path(""));
    let second = "[services.other]\ntype = 'ids'\nmode = 'watch'\nrules = 'a.rules'\n";
    for (text, expected) in [
        (whole.replace("log.type = 'log'", "log.type = 'count'"), "needs a stage of type log"),
        (whole.replace("count.type = 'count'", "count.type = 'log'"), "several stages of type log"),
        (whole.replace("ports.in", "stages.log.service = 'x'\nports.in"), "add [services.x]"),
        (whole.clone() + second, "several services of type ids"),
        (whole.clone() + "colour = 1\n", "unknown key `colour`"),
        (whole.replace("'offline'", "'off'"), "that is no mode"),
        (whole.replace("in -> count", "in -> nowhere"), "nowhere"),
    ] {
        fs::write(site.path("g.toml"), text)?;
        let message = refusal(site.run("run $g.toml --duration 1s")?);
        assert_has(&message, expected);
        assert_has(&message, "g.toml:");
        assert!(fs::metadata(site.path("eve")).is_err());
    }
    Ok(())
}

#[test]
fn the_detectors_streams_move_in_a_remap() -> Test {
    let site = site_with_capture()?;
    let frames = crate::ids::split_signatures();
    let ids = site.start("ids --rules $a.rules pipe:$a --alerts $eve")?;
    let mut sender = Probe(
        netslice::Ports::open(
            &specs(&[&format!("pipe:{}", site.path("a"))]),
            &options(1),
            &Default::default(),
        )?
        .slice(0)?,
    );
    // Each stream's three segments meet another number of replicas.
    for (step, replicas) in [2, 3, 1].into_iter().enumerate() {
        for stage in ["decode", "reassemble", "detect"] {
            site.run(&format!("ctl map {stage} --replicas {replicas}"))?.success()?;
        }
        for frame in &frames[600 * step..][..600] {
            while sender.0.context().room(0) == 0 {
                sender.0.wait(Some(std::time::Duration::from_millis(10)))?;
            }
            sender.send(frame);
        }
        site.await_stats(&ids, "the segments", |it| {
            it.account.received == 600 * (step as u64 + 1)
        })?;
    }
    assert_eq!(ids.stop()?.json()?["alerts_written"], 600);
    Ok(())
}

fn run_site(lab: &Lab, links: &str, kinds: &[&str]) -> io::Result<Process> {
    let service = "[services.site]\ntype = 'gateway'\nsite = '0.toml'\n";
    fs::write(lab.folder.path("g.toml"), format!("links = [{links}]\n{}{service}", stages(kinds)))?;
    let command = lab.sites.gateways[0].command(NETSLICE);
    lab.folder.spawn(command, "run $g.toml --name side0 --json --duration 120s")
}

#[test]
fn a_graph_names_the_gateways_stages() -> Test {
    needs_root!("ip");
    let lab = Lab::new(Sites::cabled(1)?)?;
    lab.configure(PORTS, 0, "fec = '8,3'\nsplit_tcp = true")?;
    let short = run_site(&lab, "'lan <-> selectors <-> esp <-> wan'", &["selectors", "esp"])?;
    assert_has(&refusal(short.wait()?), "needs a stage of type accelerate");

    let links = "'lan <-> selectors <-> split.0', 'split.2 <-> stack', \
                 'split.1 <-> accelerate <-> count <-> esp <-> wan'";
    let graph =
        run_site(&lab, links, &["selectors", "split", "accelerate", "count", "esp"])?.ready()?;
    let _other = lab.start(1, 1)?;
    lab.await_tunnel()?;
    lab.transfer(1 << 20)?;
    let report = graph.stop()?.json()?;
    assert_eq!(report["gateways"]["site"]["tunnels"][0]["state"], "up");
    assert!(serde_json::from_value::<netslice::Summary>(report)?.account.balanced());
    Ok(())
}

//! `--plot`: latency and inter-arrival times as an SVG.

use netslice::files::{FileUse, check_distinct};
use netslice::units::si;
use netslice::{Error, PortSpec, Result};
use netslice_apps::sink::Report;
use plotters::prelude::*;
use std::collections::BTreeMap;
use std::path::Path;

const BINS_PER_DECADE: f64 = 24.0;

/// Refuses a run in which the plot or one of the ports would overwrite another's file.
pub fn check_beside(plot: Option<&Path>, ports: &[&PortSpec]) -> Result<()> {
    let mut files: Vec<_> = ports.iter().filter_map(|port| port.file_use()).collect();
    files.extend(plot.map(|path| FileUse::written(format!("--plot {}", path.display()), path)));
    check_distinct(&files)
}

pub fn write(path: &Path, report: &Report) -> Result<()> {
    let mut svg = String::new();
    draw(&mut svg, report)
        .map_err(|error| Error::new(path.display(), format!("cannot draw it: {error}")))?;
    std::fs::write(path, svg).map_err(|error| Error::io(path.display(), "write it", &error))
}

fn draw(svg: &mut String, report: &Report) -> Result<(), Box<dyn std::error::Error>> {
    let page = SVGBackend::with_string(svg, (900, 640)).into_drawing_area();
    page.fill(&WHITE)?;
    let panels =
        [("Latency", &report.latency_ns), ("Time between arrivals", &report.inter_arrival_ns)];
    for (area, (title, times)) in page.split_evenly((2, 1)).iter().zip(panels) {
        // Both axes are logarithmic, so that a tail of a few packets shows beside the bulk.
        let mut bins = BTreeMap::<i32, f64>::new();
        for &(nanos, count) in times.iter().flat_map(|times| &times.steps) {
            *bins.entry(((nanos.max(1) as f64).log10() * BINS_PER_DECADE) as i32).or_default() +=
                count as f64;
        }
        let edge = |bin: i32| 10f64.powf(f64::from(bin) / BINS_PER_DECADE);
        // Without packets, the axis goes from 1 µs to 10 µs.
        let first = bins.keys().next().unwrap_or(&72);
        let last = bins.keys().last().unwrap_or(&96);
        let tallest = bins.values().copied().fold(1.0, f64::max);
        let caption = times
            .as_ref()
            .map_or(format!("{title}: no packets"), |times| format!("{title}: {times}"));
        let mut chart = ChartBuilder::on(area)
            .caption(caption, ("sans-serif", 17))
            .margin(14)
            .x_label_area_size(28)
            .y_label_area_size(72)
            .build_cartesian_2d(
                (edge(first - 6)..edge(last + 7)).log_scale(),
                (0.5..2.0 * tallest).log_scale(),
            )?;
        let time = |nanos: &f64| si(nanos / 1e9, "s");
        let count = |count: &f64| format!("{count:.0}");
        chart
            .configure_mesh()
            .x_label_formatter(&time)
            .y_label_formatter(&count)
            .y_desc("packets")
            .max_light_lines(0)
            .draw()?;
        let bar = |(&bin, &count)| {
            Rectangle::new(
                [(edge(bin), 0.5), (edge(bin + 1), count)],
                RGBColor(40, 100, 170).filled(),
            )
        };
        chart.draw_series(bins.iter().map(bar))?;
    }
    Ok(page.present()?)
}

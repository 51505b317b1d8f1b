//! `--plot`: the verdict, the rates and the times as an SVG.

use crate::results::{Outcome, Results, SearchResult, SearchStep};
use netslice::files::{FileUse, check_distinct};
use netslice::units::si;
use netslice::{Error, PortSpec, Result};
use netslice_apps::sink::{Distribution, Report};
use plotters::coord::Shift;
use plotters::prelude::*;
use std::collections::BTreeMap;
use std::path::Path;

const BINS_PER_DECADE: f64 = 24.0;
const WIDTH: u32 = 900;
const HEADER_HEIGHT: u32 = 44;
const PANEL_HEIGHT: u32 = 300;
const GOOD: RGBColor = RGBColor(40, 100, 170);
const BAD: RGBColor = RGBColor(190, 50, 40);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), Box<dyn std::error::Error>>;

enum Panel<'a> {
    Sizes(&'a [Results]),
    Search(&'a Results, &'a SearchResult),
    Times(&'static str, &'a Option<Distribution>),
}

/// Refuses a run in which the plot or one of the ports would overwrite another's file.
pub fn check_beside(plot: Option<&Path>, ports: &[&PortSpec]) -> Result<()> {
    let mut files: Vec<_> = ports.iter().filter_map(|port| port.file_use()).collect();
    files.extend(plot.map(|path| FileUse::written(format!("--plot {}", path.display()), path)));
    check_distinct(&files)
}

/// Draws what a sink has measured by itself.
pub fn write_report(path: &Path, report: &Report) -> Result<()> {
    let header = format!("test packets {}, {}", report.test_packets, report.faults);
    write(path, &header, report.faults.lost == 0, &times_of(report))
}

pub(crate) fn write_outcome(path: &Path, Outcome { shown, sizes }: &Outcome) -> Result<()> {
    let mut panels = Vec::from_iter((!sizes.is_empty()).then_some(Panel::Sizes(sizes)));
    let searched = if sizes.is_empty() { std::slice::from_ref(shown) } else { sizes };
    panels.extend(searched.iter().filter_map(|it| Some(Panel::Search(it, it.search.as_ref()?))));
    panels.extend(times_of(&shown.forward.report));
    panels.extend(
        shown.reverse.iter().map(|it| Panel::Times("Reverse latency", &it.report.latency_ns)),
    );
    let header = format!("Size {}: {}", shown.size, shown.headline());
    write(path, &header, shown.failed.is_none() && shown.is_valid(), &panels)
}

fn times_of(report: &Report) -> [Panel<'_>; 2] {
    [
        Panel::Times("Latency", &report.latency_ns),
        Panel::Times("Time between arrivals", &report.inter_arrival_ns),
    ]
}

fn colour(is_good: bool) -> RGBColor {
    if is_good { GOOD } else { BAD }
}

fn write(path: &Path, header: &str, is_good: bool, panels: &[Panel]) -> Result<()> {
    let mut svg = String::new();
    draw(&mut svg, header, is_good, panels)
        .map_err(|error| Error::new(path.display(), format!("cannot draw it: {error}")))?;
    std::fs::write(path, svg).map_err(|error| Error::io(path.display(), "write it", &error))
}

fn draw(svg: &mut String, header: &str, is_good: bool, panels: &[Panel]) -> Drawn {
    let height = HEADER_HEIGHT + PANEL_HEIGHT * panels.len() as u32;
    let page = SVGBackend::with_string(svg, (WIDTH, height)).into_drawing_area();
    page.fill(&WHITE)?;
    let (top, rest) = page.split_vertically(HEADER_HEIGHT);
    top.draw_text(header, &("sans-serif", 21).into_font().color(&colour(is_good)), (14, 14))?;
    for (area, panel) in rest.split_evenly((panels.len(), 1)).iter().zip(panels) {
        match *panel {
            Panel::Sizes(sizes) => draw_sizes(area, sizes)?,
            Panel::Search(results, search) => draw_search(area, &results.size, search)?,
            Panel::Times(title, times) => draw_times(area, title, times)?,
        }
    }
    Ok(page.present()?)
}

fn chart_on<'a, 'b>(area: &'a Area<'b>, caption: &str) -> ChartBuilder<'a, 'b, SVGBackend<'b>> {
    let mut chart = ChartBuilder::on(area);
    chart.caption(caption, ("sans-serif", 17)).margin(14).margin_right(40);
    chart.x_label_area_size(28).y_label_area_size(84);
    chart
}

fn draw_sizes(area: &Area, sizes: &[Results]) -> Drawn {
    let highest = sizes.iter().map(|it| it.forward.offered_pps).fold(1.0, f64::max);
    let mut chart = chart_on(area, "Rate for each frame size; red has failed")
        .build_cartesian_2d(-0.5..sizes.len() as f64 - 0.5, 0.0..1.1 * highest)?;
    let size = |at: &f64| {
        let is_at_bar = (at - at.round()).abs() < 0.01;
        let results = if is_at_bar { sizes.get(at.round() as usize) } else { None };
        results.map(|it| it.size.clone()).unwrap_or_default()
    };
    let rate = |rate: &f64| si(*rate, "pps");
    let mut mesh = chart.configure_mesh();
    mesh.x_labels(2 * sizes.len()).x_label_formatter(&size).y_label_formatter(&rate);
    mesh.disable_x_mesh().max_light_lines(0).draw()?;
    let bar = |(index, results): (usize, &Results)| {
        let corners =
            [(index as f64 - 0.3, 0.0), (index as f64 + 0.3, results.forward.offered_pps)];
        Rectangle::new(corners, colour(results.failed.is_none() && results.is_valid()).filled())
    };
    chart.draw_series(sizes.iter().enumerate().map(bar))?;
    Ok(())
}

fn draw_search(area: &Area, size: &str, search: &SearchResult) -> Drawn {
    let point =
        |trial: &SearchStep| (trial.rate, 100.0 * trial.lost as f64 / trial.offered.max(1) as f64);
    let mut curve: Vec<_> = search.trials.iter().map(point).collect();
    curve.sort_by(|one, other| one.0.total_cmp(&other.0));
    let highest = curve.last().map_or(1.0, |last| last.0);
    let worst = curve.iter().map(|point| point.1).fold(0.01, f64::max);
    let best = search.rate.map_or("no rate".into(), |rate| si(rate, search.unit));
    let mut chart =
        chart_on(area, &format!("Loss at each rate of the search, size {size}: {best} passed"))
            .build_cartesian_2d(0.0..1.03 * highest, 0.0..1.1 * worst)?;
    let rate = |rate: &f64| si(*rate, search.unit);
    let share = |percent: &f64| format!("{percent:.3}%");
    chart
        .configure_mesh()
        .x_labels(8)
        .x_label_formatter(&rate)
        .y_label_formatter(&share)
        .max_light_lines(0)
        .draw()?;
    chart.draw_series(LineSeries::new(curve, BLACK))?;
    chart.draw_series(
        search.trials.iter().map(|it| Circle::new(point(it), 4, colour(it.passed).filled())),
    )?;
    Ok(())
}

fn draw_times(area: &Area, title: &str, times: &Option<Distribution>) -> Drawn {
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
    let caption =
        times.as_ref().map_or(format!("{title}: no packets"), |times| format!("{title}: {times}"));
    let mut chart = chart_on(area, &caption).build_cartesian_2d(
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
    let bar =
        |(&bin, &count)| Rectangle::new([(edge(bin), 0.5), (edge(bin + 1), count)], GOOD.filled());
    chart.draw_series(bins.iter().map(bar))?;
    Ok(())
}

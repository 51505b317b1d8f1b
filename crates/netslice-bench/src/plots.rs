//! `--plots`: rows that differ in one figure, as lines in an SVG.

use netslice::{Error, Result};
use netslice_cli::bench::{Measured, Point};
use plotters::prelude::*;
use std::path::Path;

const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(0, 158, 115), RGBColor(213, 94, 0), RGBColor(120, 120, 120)];

pub fn write(folder: &Path, rows: &[Measured]) -> Result<()> {
    let plotted: Vec<_> = rows.iter().filter_map(|row| Some((row.point?, row))).collect();
    for rows in plotted.chunk_by(|a, b| a.0.file == b.0.file) {
        let path = folder.join(rows[0].0.file).with_extension("svg");
        let mut svg = String::new();
        draw(&mut svg, rows)
            .map_err(|error| Error::new(path.display(), format!("cannot draw it: {error}")))?;
        std::fs::write(&path, svg)
            .map_err(|error| Error::io(path.display(), "write it", &error))?;
    }
    Ok(())
}

fn draw(svg: &mut String, rows: &[(Point, &Measured)]) -> Result<(), Box<dyn std::error::Error>> {
    let page = SVGBackend::with_string(svg, (720, 400)).into_drawing_area();
    page.fill(&WHITE)?;
    let widest = rows.iter().map(|it| it.0.x).fold(1.0, f64::max);
    let (first, row) = rows[0];
    let tallest = rows.iter().flat_map(|it| it.1.medians()).map(|it| it.1).fold(1.0, f64::max);
    let mut chart = ChartBuilder::on(&page)
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(56)
        .build_cartesian_2d(0.0..widest * 1.02, 0.0..tallest * 1.35)?;
    let whole = |value: &f64| format!("{value}");
    let font = ("sans-serif", 15);
    let goodput = format!("goodput, {}", row.unit);
    let mut mesh = chart.configure_mesh();
    mesh.x_desc(first.axis).y_desc(goodput).x_label_formatter(&whole).y_label_formatter(&whole);
    mesh.label_style(font).max_light_lines(0).draw()?;
    for ((name, _), colour) in row.medians().zip(COLOURS.into_iter().cycle()) {
        let median = |row: &Measured| row.medians().find(|it| it.0 == name).map(|it| it.1);
        let points = rows.iter().filter_map(|(point, row)| Some((point.x, median(row)?)));
        let style = colour.stroke_width(2);
        let line = chart.draw_series(LineSeries::new(points, style).point_size(3))?;
        line.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperRight)
        .background_style(WHITE)
        .label_font(font)
        .draw()?;
    Ok(page.present()?)
}

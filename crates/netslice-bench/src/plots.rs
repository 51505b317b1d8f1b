//! `--plots`: rows that differ in one parameter, drawn as a line for each contender in an SVG.

use netslice::{Error, Result};
use netslice_cli::bench::{Measured, Point};
use plotters::prelude::*;
use std::path::Path;

const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(0, 158, 115), RGBColor(213, 94, 0), RGBColor(120, 120, 120)];
const FONT: (&str, i32) = ("sans-serif", 15);

struct PlottedRow<'a> {
    point: Point,
    row: &'a Measured,
}

impl PlottedRow<'_> {
    /// The contender's x and y in this row, if it ran.
    fn position(&self, contender: &str) -> Option<(f64, f64)> {
        let (_, median) = self.row.medians().find(|(name, _)| *name == contender)?;
        Some((self.point.x, median))
    }
}

pub fn write(folder: &Path, rows: &[Measured]) -> Result<()> {
    let plotted: Vec<_> =
        rows.iter().filter_map(|row| Some(PlottedRow { point: row.point?, row })).collect();
    for rows in plotted.chunk_by(|a, b| a.point.file == b.point.file) {
        let path = folder.join(rows[0].point.file).with_extension("svg");
        let mut svg = String::new();
        draw(&mut svg, rows)
            .map_err(|error| Error::new(path.display(), format!("cannot draw it: {error}")))?;
        std::fs::write(&path, svg)
            .map_err(|error| Error::io(path.display(), "write it", &error))?;
    }
    Ok(())
}

fn draw(svg: &mut String, rows: &[PlottedRow]) -> Result<(), Box<dyn std::error::Error>> {
    let first = &rows[0];
    let max_x = rows.iter().map(|it| it.point.x).fold(1.0, f64::max);
    let medians = rows.iter().flat_map(|it| it.row.medians());
    let max_y = medians.map(|(_, median)| median).fold(1.0, f64::max);

    let page = SVGBackend::with_string(svg, (720, 400)).into_drawing_area();
    page.fill(&WHITE)?;
    // The legend stands in the room above the highest line.
    let mut chart = ChartBuilder::on(&page)
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(56)
        .build_cartesian_2d(0.0..max_x * 1.02, 0.0..max_y * 1.35)?;
    chart
        .configure_mesh()
        .x_desc(first.point.axis)
        .y_desc(format!("goodput, {}", first.row.unit))
        .x_label_formatter(&f64::to_string)
        .y_label_formatter(&f64::to_string)
        .label_style(FONT)
        .max_light_lines(0)
        .draw()?;
    for ((name, _), colour) in first.row.medians().zip(COLOURS.into_iter().cycle()) {
        let points = rows.iter().filter_map(|row| row.position(name));
        let style = colour.stroke_width(2);
        let line = chart.draw_series(LineSeries::new(points, style).point_size(3))?;
        line.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .background_style(WHITE)
        .label_font(FONT)
        .draw()?;
    Ok(page.present()?)
}

//! Bar plots of `activity`, as geometry for an SVG that is `BINS` wide and 100 high.

use serde::Serialize;
use serde_json::Value;

use crate::health::durations::span;

const BINS: i64 = 60;

#[derive(Serialize)]
pub struct Plot {
    title: &'static str,
    peak: String,
    bars: Vec<Bar>,
}

#[derive(Serialize)]
struct Bar {
    series: &'static str,
    x: i64,
    height: f64,
    label: String,
}

pub fn plots(rows: &[Value], source: &str, bin_minutes: u32) -> [Plot; 3] {
    let plot = |title, series: &[&'static str], format: fn(f64) -> String| {
        let ours = || rows.iter().filter(|row| row["source"] == source);
        let point = |name: &'static str, row: &Value| {
            Some((name, row["bins_ago"].as_i64()?, row[name].as_f64()?))
        };
        let points: Vec<_> =
            series.iter().flat_map(|name| ours().filter_map(|row| point(name, row))).collect();
        let peak = points.iter().map(|(.., value)| *value).fold(0.0, f64::max);
        let bar = |(series, ago, value): (&'static str, i64, f64)| Bar {
            series,
            x: BINS - 1 - ago,
            height: (value / peak * 100.0).round().max(2.0),
            label: format!("{series}: {}, {} min ago", format(value), ago * i64::from(bin_minutes)),
        };
        Plot { title, peak: format(peak), bars: points.into_iter().map(bar).collect() }
    };
    let whole = |count: f64| count.to_string();
    [
        plot("Events received", &["received"], whole),
        plot("Lag, p50 and p99", &["lag_p99", "lag_p50"], span),
        plot("Failed attempts", &["failed"], whole),
    ]
}

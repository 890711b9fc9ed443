//! Lengths of time, for people to read.

/// A duration to about two figures, such as `40 ms` or `3.2 h`.
pub fn span(seconds: f64) -> String {
    let units = [(86_400.0, "d"), (3600.0, "h"), (60.0, "min"), (1.0, "s")];
    match units.into_iter().find(|(size, _)| seconds >= *size) {
        Some((size, unit)) if seconds < size * 10.0 => format!("{:.1} {unit}", seconds / size),
        Some((size, unit)) => format!("{:.0} {unit}", seconds / size),
        None => format!("{:.0} ms", seconds.max(0.0) * 1000.0),
    }
}

pub fn ago(at: crate::billing::Timestamp) -> String {
    format!("{} ago", span((chrono::Utc::now() - at).as_seconds_f64()))
}

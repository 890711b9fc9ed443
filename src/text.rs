//! Other people's text, made safe to store, log and print.

const ERROR_CHARS_MAX: usize = 2000;

/// One bounded line. Control characters are spelled out: Postgres refuses NUL, and a terminal
/// obeys the rest.
pub fn one_line(text: &str) -> String {
    let mut line = String::new();
    for (count, character) in text.chars().enumerate() {
        match character {
            _ if count == ERROR_CHARS_MAX => return line + "…",
            _ if character.is_control() => line.extend(character.escape_default()),
            _ => line.push(character),
        }
    }
    line
}

/// A secret of 192 random bits, in hexadecimal.
pub fn random_token() -> String {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    hex::encode(bytes)
}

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

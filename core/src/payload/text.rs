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

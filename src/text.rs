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

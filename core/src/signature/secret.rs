//! New passwords, tokens and webhook secrets.

/// A secret of 192 random bits, in hexadecimal.
pub fn random_token() -> String {
    let mut bytes = [0; 24];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has a source of randomness");
    hex::encode(bytes)
}

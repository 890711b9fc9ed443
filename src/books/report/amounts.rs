//! Amounts as people read them.

/// A spreadsheet would take an empty cell for zero.
pub const UNKNOWN: &str = "unknown";

pub fn major_units(minor_units: Option<impl Into<i128>>, decimals: u16) -> String {
    let Some(amount) = minor_units.map(Into::<i128>::into) else { return UNKNOWN.into() };
    let (sign, scale) = (if amount < 0 { "-" } else { "" }, 10_u128.pow(decimals.into()));
    let (whole, part) = (amount.unsigned_abs() / scale, amount.unsigned_abs() % scale);
    match usize::from(decimals) {
        0 => format!("{sign}{whole}"),
        width => format!("{sign}{whole}.{part:0width$}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_keep_their_sign_and_every_digit() {
        let cases = [(-5, 2, "-0.05"), (0, 2, "0.00"), (1200, 0, "1200"), (-1230, 3, "-1.230")];
        for (amount, decimals, expected) in cases {
            assert_eq!(major_units(Some(amount), decimals), expected);
        }
        assert_eq!(major_units(Some(i64::MIN), 2), "-92233720368547758.08");
        assert_eq!(major_units(None::<i64>, 2), "unknown");
    }
}

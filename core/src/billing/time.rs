//! Points in time, and how long a billing period or a trial is.

use chrono::{DateTime, Days, Months, Utc};
use serde::{Deserialize, Serialize};

pub type Timestamp = DateTime<Utc>;

/// 9999-01-01. Every time that is stored has a year of four digits.
const LAST_SECOND: i64 = 253_370_764_800;
const DAYS_IN_A_MONTH: f64 = 30.44;

/// This is a stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Length {
    months: u32,
    days: u32,
}

impl Length {
    pub const YEAR: Self = Self { months: 12, days: 0 };

    /// `unit` is `day`, `week`, `month` or `year`.
    pub fn of(unit: &str, count: i64) -> Option<Self> {
        let count = u32::try_from(count.min(10_000)).ok().filter(|count| *count > 0)?;
        let (months, days) = match unit {
            "day" => (0, count),
            "week" => (0, 7 * count),
            "month" => (count, 0),
            "year" => (12 * count, 0),
            _ => return None,
        };
        Some(Self { months, days })
    }

    /// The usual length that fits between two times. A period that was cut to fit a billing day has none.
    pub fn between(start: Timestamp, end: Timestamp) -> Option<Self> {
        let days = (end - start).as_seconds_f64() / 86_400.0;
        let (months, weeks) = ((days / DAYS_IN_A_MONTH).round(), (days / 7.0).round());
        if (days - months * DAYS_IN_A_MONTH).abs() <= 3.5 {
            Self::of("month", months as i64)
        } else {
            Self::of("week", weeks as i64)
                .filter(|_| weeks <= 2.0 && (days - weeks * 7.0).abs() < 0.5)
        }
    }

    pub fn after(self, start: Timestamp) -> Timestamp {
        let last = DateTime::from_timestamp(LAST_SECOND, 0).expect("it is in range");
        let end = start.checked_add_months(Months::new(self.months));
        end.and_then(|end| end.checked_add_days(Days::new(self.days.into())))
            .map_or(last, |end| end.min(last))
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            months: self.months.saturating_add(other.months),
            days: self.days.saturating_add(other.days),
        }
    }
}

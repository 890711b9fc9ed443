//! What can go wrong with the database, and which of it is nobody's fault.

use sqlx::postgres::PgDatabaseError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

const POOLER_ADVICE: &str = "A pooler in transaction mode must keep prepared statements: use PgBouncer 1.21 or later \
    with `max_prepared_statements = 200`, or session mode, or a direct connection";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the database did not answer in time")]
    Silent,
    #[error("no database connection came free in time")]
    Busy,
    #[error("no host of the database's URL is what its `target_session_attrs` asks for")]
    NoSuchSession,
    #[error("commits are waiting for a synchronous standby")]
    StandbyAway,
    #[error("cannot connect to the database: {}", describe(.0))]
    Connect(sqlx::Error),
    #[error("{}", describe(.0))]
    Sql(sqlx::Error),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Sql(error)
    }
}

/// Leaves out `DETAIL`, which quotes rows.
fn describe(error: &sqlx::Error) -> String {
    let text = match error
        .as_database_error()
        .and_then(|error| error.try_downcast_ref::<PgDatabaseError>())
    {
        Some(error) if ["42P05", "26000"].contains(&error.code()) => {
            format!("{} (SQLSTATE {}). {POOLER_ADVICE}", error.message(), error.code())
        }
        Some(error) => format!("{} (SQLSTATE {})", error.message(), error.code()),
        None => error.to_string(),
    };
    crate::payload::one_line(&text)
}

impl Error {
    /// What the statement itself raised.
    pub fn message(&self) -> Option<&str> {
        let Self::Sql(error) = self else { return None };
        Some(error.as_database_error()?.message())
    }

    /// Whether the SQLSTATE begins with one of these.
    pub fn is(&self, states: &[&str]) -> bool {
        let (Self::Sql(error) | Self::Connect(error)) = self else { return false };
        let code = error.as_database_error().and_then(|error| error.code());
        code.is_some_and(|code| states.iter().any(|state| code.starts_with(state)))
    }

    /// The database is down, silent, full or read-only, whatever it was asked.
    pub fn is_outage(&self) -> bool {
        match self {
            Self::Sql(sqlx::Error::Database(_)) => self.is(&["08", "53", "57P", "25006", "25P03"]),
            Self::Sql(error) => {
                matches!(error, sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::Protocol(_))
            }
            Self::Silent
            | Self::Busy
            | Self::NoSuchSession
            | Self::StandbyAway
            | Self::Connect(_) => true,
        }
    }

    /// It gave up waiting for a lock.
    pub fn is_lock_timeout(&self) -> bool {
        self.is(&["55P03"])
    }

    pub fn is_statement_timeout(&self) -> bool {
        self.is(&["57014"])
    }

    /// The same call is likely to succeed a little later.
    pub fn is_transient(&self) -> bool {
        self.is_outage() || self.is_lock_timeout()
    }

    pub fn is_deadlock(&self) -> bool {
        self.is(&["40001", "40P01"])
    }
}

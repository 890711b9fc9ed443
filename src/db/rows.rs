//! Rows into structs, and structs into arrays.

/// Declares a struct whose fields are read from the columns of the same names. sqlx's own derive
/// would build sqlx and its TLS stack a second time.
macro_rules! row {
    ($(#[$meta:meta])* pub struct $name:ident {
        $($(#[$field_meta:meta])* pub $field:ident: $type:ty,)*
    }) => {
        $(#[$meta])*
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)*
        }

        impl sqlx::FromRow<'_, sqlx::postgres::PgRow> for $name {
            fn from_row(row: &sqlx::postgres::PgRow) -> sqlx::Result<Self> {
                Ok(Self { $($field: sqlx::Row::try_get(row, stringify!($field))?,)* })
            }
        }
    };
}
pub(crate) use row;

/// One field of each row, to bind as an array.
pub fn column<'a, R, T>(rows: impl IntoIterator<Item = &'a R>, field: impl Fn(&'a R) -> T) -> Vec<T>
where
    R: 'a,
{
    rows.into_iter().map(field).collect()
}

/// Postgres reads rows out of JSON text faster than it makes `jsonb` of it.
pub fn json_text(rows: &impl serde::Serialize) -> String {
    serde_json::to_string(rows).expect("their keys are strings")
}

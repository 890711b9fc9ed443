//! An address to listen on. A bare port keeps the listener's usual host.

use std::net::{Ipv4Addr, SocketAddr};

use serde::de::Error;
use serde::{Deserialize, Deserializer};

pub const PUBLIC_HOST: Ipv4Addr = Ipv4Addr::UNSPECIFIED;
pub const ADMIN_HOST: Ipv4Addr = Ipv4Addr::LOCALHOST;

pub fn public<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    address(PUBLIC_HOST, deserializer)
}

pub fn admin<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    address(ADMIN_HOST, deserializer)
}

fn address<'de, D: Deserializer<'de>>(
    host: Ipv4Addr,
    deserializer: D,
) -> Result<SocketAddr, D::Error> {
    let text = String::deserialize(deserializer)?;
    let text = text.trim();
    let bare =
        text.strip_prefix(':').unwrap_or(text).parse::<u16>().map(|port| (host, port).into());
    bare.or(text.parse()).map_err(|_| {
        D::Error::custom(format!(
            "`{text}` is neither a port, such as 8080, nor an address, such as {host}:8080"
        ))
    })
}

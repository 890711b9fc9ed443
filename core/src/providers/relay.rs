//! Signs a processor's event again, as the processor would have, for a handler written for it.

use anyhow::Result;

use super::provider::{Provider, RelayRules};
use crate::signature::{Credentials, Scheme, Signed};

pub struct Relay {
    rules: RelayRules,
    /// One for all the secrets, or one for each if a request may carry only one signature.
    schemes: Vec<Box<dyn Scheme>>,
}

impl Relay {
    pub fn new(
        provider: &dyn Provider,
        rules: RelayRules,
        credentials: &Credentials,
    ) -> Result<Self> {
        let Credentials { secrets, tolerance, livemode, options } = credentials;
        let together = if rules.takes_many_signatures { secrets.len() } else { 1 };
        let scheme = |secrets: &[String]| {
            provider.scheme(&Credentials {
                secrets: secrets.into(),
                tolerance: *tolerance,
                livemode: *livemode,
                options: options.clone(),
            })
        };
        Ok(Self { rules, schemes: secrets.chunks(together).map(scheme).collect::<Result<_>>()? })
    }

    /// Successive attempts take turns with the schemes, so a receiver that knows any of the secrets
    /// accepts one of them.
    pub fn sign(
        &self,
        id: &str,
        body: Vec<u8>,
        earlier_attempts: usize,
        now: i64,
    ) -> Result<Signed> {
        let scheme = &self.schemes[earlier_attempts % self.schemes.len()];
        let mut signed = scheme.sign(id, (self.rules.as_webhook)(body), now)?;
        signed.headers.push(("webhook-id", id.into()));
        Ok(signed)
    }
}

//! A month's totals, for each source, account and currency.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use super::Report;
use super::amounts::major_units;
use super::notes::{self, NO_LEDGER, Note};
use super::verdict::Verdict;
use crate::billing::Timestamp;
use crate::books::month::{self, Finding, Opening, Sum};

pub const FIGURES: [&str; 8] =
    ["gross", "refunds", "disputes", "fees", "tax", "other", "net", "payouts"];

/// In minor units, where `None` is unknown. `net = gross - refunds - disputes - fees - tax + other`. Where the seller
/// and not the processor owes the tax, that is unknown, and still in `net`.
#[derive(Clone, Default, Serialize)]
pub struct Total {
    pub source: String,
    account: Option<String>,
    pub currency: String,
    decimals: u16,
    /// `balance`, or `ledger` where that has not been read.
    basis: &'static str,
    entries: i64,
    gross: i128,
    refunds: i128,
    disputes: i128,
    fees: Option<i128>,
    tax: Option<i128>,
    other: Option<i128>,
    net: Option<i128>,
    payouts: Option<i128>,
    /// The processor's balance, when the month began and when it ended.
    opening: Option<i128>,
    closing: Option<i128>,
    /// How many entries have no fee, and the sum of the fees of the others.
    unknown_fees: i64,
    known_fees: i128,
    /// `None` unless the ledger has been compared with the balance.
    breaks: Option<i64>,
    payouts_not_tied: i64,
}

impl Total {
    /// `sums` are its categories.
    fn add_up(&mut self, sums: &[&Sum]) {
        let gross = |category| -> i128 {
            sums.iter().filter(|sum| sum.category == category).map(|sum| sum.gross).sum()
        };
        let is_whole = !sums.iter().any(|sum| sum.is_from_ledger);
        self.basis = if is_whole { "balance" } else { "ledger" };
        self.entries = sums.iter().map(|sum| sum.entries).sum();
        (self.gross, self.refunds, self.disputes) =
            (gross("payment"), -gross("refund"), -gross("dispute"));
        self.unknown_fees = sums.iter().map(|sum| sum.unknown_fees).sum();
        self.known_fees = sums.iter().map(|sum| sum.fee).sum();
        self.fees = (is_whole && self.unknown_fees == 0).then_some(self.known_fees);
        let is_tax_known = sums.iter().all(|sum| sum.unknown_taxes == 0);
        self.tax = is_tax_known.then(|| sums.iter().map(|sum| sum.tax).sum());
        self.other = is_whole.then(|| gross("other"));
        self.payouts = is_whole.then(|| -gross("payout"));
        let before_costs = self.gross - self.refunds - self.disputes + gross("other");
        self.net = self.fees.zip(self.tax).map(|(fees, tax)| before_costs - fees - tax);
    }

    /// Adds another of its currency. Processors may count one currency in different units.
    fn add(&mut self, other: &Self) {
        let decimals = self.decimals.max(other.decimals);
        let [own, others] =
            [self.decimals, other.decimals].map(|used| 10_i128.pow((decimals - used).into()));
        let add = |sum: &mut i128, more: i128| *sum = *sum * own + more * others;
        add(&mut self.gross, other.gross);
        add(&mut self.refunds, other.refunds);
        add(&mut self.disputes, other.disputes);
        for (sum, more) in [
            (&mut self.fees, other.fees),
            (&mut self.tax, other.tax),
            (&mut self.other, other.other),
            (&mut self.net, other.net),
            (&mut self.payouts, other.payouts),
            (&mut self.opening, other.opening),
            (&mut self.closing, other.closing),
        ] {
            *sum = sum.zip(more).map(|(sum, more)| sum * own + more * others);
        }
        (self.decimals, self.source, self.account) = (decimals, String::new(), None);
    }

    pub fn opening_and_closing(&self) -> [String; 2] {
        [self.opening, self.closing].map(|amount| major_units(amount, self.decimals))
    }

    /// In the order of `FIGURES`.
    pub fn figures(&self) -> [String; 8] {
        let Self { gross, refunds, disputes, fees, tax, other, net, payouts, .. } = *self;
        [Some(gross), Some(refunds), Some(disputes), fees, tax, other, net, payouts]
            .map(|amount| major_units(amount, self.decimals))
    }

    pub fn account(&self) -> &str {
        self.account.as_deref().unwrap_or_default()
    }

    fn note(&self, code: &'static str, text: String) -> Note {
        let note = Note::new(&self.source, Some(self.account()), code, text);
        Note { currency: Some(self.currency.clone()), ..note }
    }

    fn note_on_fees(&self) -> Option<Note> {
        let (count, known) = (self.unknown_fees, major_units(Some(self.known_fees), self.decimals));
        let text = match self.basis {
            "ledger" => {
                "These figures are the ledger's, which has no processing fees or payouts.".into()
            }
            _ => {
                format!("Entries whose fee is not known: {count}. The other fees come to {known}.")
            }
        };
        self.fees.is_none().then(|| self.note("unknown_fees", text))
    }
}

#[derive(Serialize)]
pub struct Books<'a> {
    pub month: &'a str,
    pub timezone: &'a str,
    pub livemode: bool,
    from: Timestamp,
    to: Timestamp,
    pub verdict: Verdict,
    pub totals: Vec<Total>,
    sources_without_ledger: Vec<String>,
    pub notes: Vec<Note>,
}

impl<'a> Books<'a> {
    pub async fn read(report: &'a Report<'_>) -> Result<Self> {
        let (pool, scope) = (report.pool, &report.scope);
        let periods = month::periods(pool, scope).await?;
        let (sums, findings, openings) = tokio::try_join!(
            month::sums(pool, scope),
            month::findings(pool, scope),
            month::openings(pool, scope)
        )?;
        let mut notes = notes::on_sources(report);
        notes.extend(notes::on_periods(report, &periods));

        let mut groups = BTreeMap::<_, Vec<&Sum>>::new();
        for sum in &sums {
            groups.entry((&sum.source, &sum.account, &sum.currency)).or_default().push(sum);
        }
        for Finding { source, account, currency, .. } in &findings {
            currency
                .iter()
                .for_each(|currency| _ = groups.entry((source, account, currency)).or_default());
        }
        for Opening { source, account, currency, .. } in
            openings.iter().filter(|one| one.amount != Some(0))
        {
            groups.entry((source, account, currency)).or_default();
        }
        let mut totals = Vec::new();
        for ((source, account, currency), sums) in groups {
            let count = |name| -> i64 {
                let is_meant = |one: &&Finding| {
                    (&one.source, &one.account, one.name.as_str()) == (source, account, name)
                        && one.currency.as_ref().is_none_or(|own| own == currency)
                };
                findings.iter().filter(is_meant).map(|one| one.count).sum()
            };
            let period =
                periods.iter().find(|one| (&one.source, &one.account) == (source, account));
            let mut total = Total {
                source: source.clone(),
                account: Some(account.clone()).filter(|id| !id.is_empty()),
                currency: currency.clone(),
                decimals: report.decimals(source, currency),
                breaks: (period.is_some() && count("unproved") == 0).then(|| count("breaks")),
                payouts_not_tied: count("payouts_not_tied"),
                ..Total::default()
            };
            total.add_up(&sums);
            let books = report.books_of(source);
            total.payouts.take_if(|_| !books.is_some_and(|books| books.has_payouts));
            total.tax.take_if(|tax| *tax == 0 && !books.is_some_and(|books| books.keeps_tax));
            if period.is_some_and(|period| period.read_from <= Timestamp::UNIX_EPOCH) {
                let earlier = openings.iter().find(|one| {
                    (&one.source, &one.account, &one.currency) == (source, account, currency)
                });
                total.opening = earlier.map_or(Some(0), |one| one.amount);
                total.closing = (|| Some(total.opening? + total.net? - total.payouts?))();
            }
            notes.extend(total.note_on_fees());
            totals.push(total);
        }
        notes.extend(findings.iter().map(note_on));
        notes.sort_by(|a, b| {
            (&a.source, &a.account, &a.currency).cmp(&(&b.source, &b.account, &b.currency))
        });

        let compared =
            Vec::from_iter(totals.iter().map(|total| (&*total.source, total.breaks.is_some())));
        let without_ledger = notes.iter().filter(|note| note.code == NO_LEDGER);
        Ok(Self {
            month: &report.name,
            timezone: &scope.month.timezone,
            livemode: scope.livemode,
            from: scope.month.from,
            to: scope.month.to,
            verdict: Verdict::of(&compared, &notes),
            totals,
            sources_without_ledger: without_ledger.map(|note| note.source.clone()).collect(),
            notes,
        })
    }

    /// One for each currency that several totals have. It has no source.
    pub fn by_currency(&self) -> Vec<Total> {
        let mut sums = BTreeMap::<_, Total>::new();
        for total in &self.totals {
            sums.entry(&total.currency)
                .and_modify(|sum| sum.add(total))
                .or_insert_with(|| total.clone());
        }
        sums.into_values().filter(|sum| sum.source.is_empty()).collect()
    }
}

fn note_on(Finding { source, account, currency, name, count }: &Finding) -> Note {
    let (code, text) = match name.as_str() {
        "breaks" => {
            ("breaks", "Payments in `ledger_breaks`, whose ledger entries differ from the balance")
        }
        "payouts_not_tied" => {
            ("payouts_not_tied", "Payouts that differ from the sum of their entries")
        }
        "payouts_not_itemised" => {
            ("payouts_not_itemised", "Payouts that are manual, or not yet itemised")
        }
        "excused" => {
            ("excused", "Payments that differ from the balance, and were converted or accepted")
        }
        _ => ("unproved", "Breaks were not counted. Entries that have yet to be proved"),
    };
    Note {
        currency: currency.clone(),
        ..Note::new(source, Some(account), code, format!("{text}: {count}."))
    }
}

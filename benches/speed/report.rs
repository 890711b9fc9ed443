//! Collects each figure's rounds, and shows their medians.

use crate::client::quantile;

#[derive(Default)]
pub struct Report(Vec<(String, Vec<f64>)>);

impl Report {
    pub fn add(&mut self, name: &str, value: f64) {
        eprintln!("{value:10.3}  {name}");
        match self.0.iter_mut().find(|(known, _)| known == name) {
            Some((_, rounds)) => rounds.push(value),
            None => self.0.push((name.into(), vec![value])),
        }
    }

    pub fn median(&self, name: &str) -> Option<f64> {
        self.0
            .iter()
            .find(|(known, _)| known == name)
            .map(|(_, rounds)| quantile(rounds.clone(), 0.5))
    }

    pub fn table(&self) -> String {
        let row = |(name, rounds): &(String, Vec<f64>)| {
            let [least, median, most] =
                [0.0, 0.5, 1.0].map(|share| quantile(rounds.clone(), share));
            let digits = if median < 1.0 { 3 } else { usize::from(median < 100.0) };
            format!("| {name} | {median:.digits$} | {least:.digits$} to {most:.digits$} |\n")
        };
        "| Figure | Median | Range |\n|---|--:|--:|\n".to_owned()
            + &self.0.iter().map(row).collect::<String>()
    }

    /// A bar for each of these figures that was measured, as SVG.
    pub fn plot(&self, figures: &[(&str, &str)]) -> String {
        let bars: Vec<_> = figures
            .iter()
            .filter_map(|(name, colour)| Some((name, colour, self.median(name)?)))
            .collect();
        let (most, height) =
            (bars.iter().map(|bar| bar.2).fold(1.0, f64::max), bars.len() * 30 + 44);
        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 760 {height}' font-family='sans-serif' font-size='13'>\n\
             <rect width='760' height='{height}' fill='white'/>\n<text x='290' y='22' font-weight='bold'>Events a second</text>\n"
        );
        for (row, (name, colour, value)) in bars.into_iter().enumerate() {
            let (y, width, name) =
                (row * 30 + 36, value / most * 410.0, name.trim_end_matches(", events/s"));
            svg += &format!(
                "<g transform='translate(290 {y})'><text x='-8' y='15' text-anchor='end'>{name}</text>\
                 <rect width='{width:.0}' height='21' fill='{colour}'/><text x='{:.0}' y='15'>{value:.0}</text></g>\n",
                width + 6.0
            );
        }
        svg + "</svg>\n"
    }
}

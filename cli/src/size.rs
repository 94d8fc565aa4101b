//! Sizes on the command line.

/// With PostgreSQL's units, each 1024 times the one before.
pub fn parse(text: &str) -> Result<u64, &'static str> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let power = ["", "kb", "mb", "gb", "tb"].iter().position(|unit| text[number.len()..].eq_ignore_ascii_case(unit));
    let size =
        number.trim().parse::<u64>().ok().zip(power).and_then(|(number, power)| number.checked_mul(1 << (10 * power)));
    size.filter(|&size| size > 0).ok_or("expected a whole number above 0, perhaps with kB, MB, GB or TB")
}

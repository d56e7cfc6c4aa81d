//! Label selectors, as people write them in annotations.

use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::Labels;

#[derive(Clone, Debug, PartialEq)]
pub struct Selector(Vec<(String, Test)>);

#[derive(Clone, Debug, PartialEq)]
enum Test {
    In(Vec<String>),
    NotIn(Vec<String>),
    Exists,
    Absent,
    Above(i64),
    Below(i64),
}

impl Selector {
    pub fn from_labels(labels: Labels) -> Self {
        Self(labels.into_iter().map(|(key, value)| (key, Test::In(vec![value]))).collect())
    }

    /// `None` if an operator is not known.
    pub fn from_object(object: LabelSelector) -> Option<Self> {
        let mut selector = Self::from_labels(object.match_labels.unwrap_or_default());
        for expression in object.match_expressions.unwrap_or_default() {
            let values = expression.values.unwrap_or_default();
            let test = match expression.operator.as_str() {
                "In" => Test::In(values),
                "NotIn" => Test::NotIn(values),
                "Exists" => Test::Exists,
                "DoesNotExist" => Test::Absent,
                _ => return None,
            };
            selector.0.push((expression.key, test));
        }
        Some(selector)
    }

    /// Reads kubectl's syntax, `key: value` pairs, or a JSON map. The error is the cause.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let text = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).unwrap_or(text);
        let mut depth = 0;
        let terms = text.split(|c| {
            depth += i32::from(c == '(') - i32::from(c == ')');
            depth == 0 && matches!(c, ',' | '\n')
        });
        let terms = terms.map(str::trim).filter(|term| !term.is_empty());
        terms.map(requirement).collect::<Result<_, _>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|(key, test)| {
            let value = labels.get(key);
            let number = || value.and_then(|value| value.parse::<i64>().ok());
            match test {
                Test::In(values) => value.is_some_and(|value| values.contains(value)),
                Test::NotIn(values) => !value.is_some_and(|value| values.contains(value)),
                Test::Exists => value.is_some(),
                Test::Absent => value.is_none(),
                Test::Above(limit) => number().is_some_and(|number| number > *limit),
                Test::Below(limit) => number().is_some_and(|number| number < *limit),
            }
        })
    }

    /// The labels that every match has.
    pub fn required_labels(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|(key, test)| match test {
            Test::In(values) if values.len() == 1 => Some((key.as_str(), values[0].as_str())),
            _ => None,
        })
    }
}

/// In kubectl's syntax.
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let term = |(key, test): &(String, Test)| match test {
            Test::In(values) if values.len() == 1 => format!("{key}={}", values[0]),
            Test::In(values) => format!("{key} in ({})", values.join(",")),
            Test::NotIn(values) => format!("{key} notin ({})", values.join(",")),
            Test::Exists => key.clone(),
            Test::Absent => format!("!{key}"),
            Test::Above(limit) => format!("{key}>{limit}"),
            Test::Below(limit) => format!("{key}<{limit}"),
        };
        f.write_str(&self.0.iter().map(term).collect::<Vec<_>>().join(","))
    }
}

fn requirement(term: &str) -> Result<(String, Test), String> {
    if let Some(key) = term.strip_prefix('!') {
        return Ok((label_key(key)?, Test::Absent));
    }
    let end = term.find(|c: char| c.is_whitespace() || "=!:<>(".contains(c)).unwrap_or(term.len());
    let (key, rest) = (label_key(&term[..end])?, term[end..].trim());
    let unreadable = || format!("`{term}` is not a requirement");
    let set = |list: &str| {
        let inner = list.trim().strip_prefix('(').and_then(|list| list.strip_suffix(')'));
        inner.ok_or_else(unreadable)?.split(',').map(label_value).collect::<Result<Vec<_>, _>>()
    };
    let number = |text: &str| text.trim().parse().map_err(|_| unreadable());
    let test = if rest.is_empty() {
        Test::Exists
    } else if let Some(value) = rest.strip_prefix("!=") {
        Test::NotIn(vec![label_value(value)?])
    } else if let Some(value) = ["==", "=", ":"].iter().find_map(|sign| rest.strip_prefix(sign)) {
        Test::In(vec![label_value(value)?])
    } else if let Some(list) = rest.strip_prefix("notin") {
        Test::NotIn(set(list)?)
    } else if let Some(list) = rest.strip_prefix("in") {
        Test::In(set(list)?)
    } else if let Some(limit) = rest.strip_prefix('>') {
        Test::Above(number(limit)?)
    } else if let Some(limit) = rest.strip_prefix('<') {
        Test::Below(number(limit)?)
    } else {
        return Err(unreadable());
    };
    Ok((key, test))
}

/// Takes off the quotes that YAML and JSON put around a string.
pub fn unquoted(text: &str) -> &str {
    let text = text.trim();
    let within = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    within('"').or_else(|| within('\'')).unwrap_or(text)
}

/// Whether this is a Kubernetes name or label value of at most `longest` characters.
pub fn is_word(text: &str, longest: usize) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    text.len() <= longest
        && text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || "-_.".contains(c))
}

pub fn label_key(text: &str) -> Result<String, String> {
    let text = unquoted(text);
    let valid = match text.split_once('/') {
        Some((prefix, name)) => is_word(prefix, 253) && is_word(name, 63),
        None => is_word(text, 63),
    };
    valid.then(|| text.to_owned()).ok_or_else(|| format!("`{text}` is not a label's key"))
}

fn label_value(text: &str) -> Result<String, String> {
    let text = unquoted(text);
    let valid = text.is_empty() || is_word(text, 63);
    valid.then(|| text.to_owned()).ok_or_else(|| format!("`{text}` is not a label's value"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_spelling() {
        let labels = [("app", "amf"), ("example.com/tier", "2")];
        let labels = labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        for (text, matches) in [
            ("app=amf", true),
            ("app == amf, example.com/tier=2", true),
            ("app=amf,example.com/tier=3", false),
            ("app!=amf", false),
            ("role!=amf", true),
            ("app in (smf, amf),!role", true),
            ("app notin (smf,amf)", false),
            ("app", true),
            ("!app", false),
            ("example.com/tier>1", true),
            ("example.com/tier<2", false),
            ("app: amf", true),
            ("app: amf\nexample.com/tier: \"3\"\n", false),
            (r#"{"app":"amf", "example.com/tier": "2"}"#, true),
            ("{\n  \"app\": \"smf\"\n}", false),
        ] {
            assert_eq!(Selector::parse(text).unwrap().matches(&labels), matches, "{text}");
        }
    }

    #[test]
    fn refuses_what_is_no_selector() {
        for text in ["app=a=b", "=amf", "app in amf", "app in (a", "a b", "{\"app\": [1]}", "{a:b"]
        {
            assert!(Selector::parse(text).is_err(), "{text}");
        }
        for text in ["", " ", "{}"] {
            assert!(Selector::parse(text).unwrap().is_empty());
        }
    }
}

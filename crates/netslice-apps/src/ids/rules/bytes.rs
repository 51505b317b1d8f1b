//! Parses `byte_test`, `byte_jump`, `byte_extract`, `byte_math`, `isdataat` and `base64_decode`.

use super::text::{Parsed, integer, negation};
use super::{Arithmetic, Base64, Field, Number, Operator, Origin, Step, VARIABLES};

/// The variables that a rule's `byte_extract` keywords have declared so far.
#[derive(Default)]
pub struct ByteVariables(Vec<String>);

impl ByteVariables {
    /// Parses a position or a length, which may be a variable.
    pub fn number(&self, text: &str) -> Parsed<Number> {
        self.variable(text).map_or_else(|| integer::<i32>(text).map(|it| Number::Is(it.into())), Ok)
    }

    fn variable(&self, text: &str) -> Option<Number> {
        self.0.iter().position(|name| name == text.trim()).map(Number::Variable)
    }

    /// Parses the arguments that the `byte_*` keywords share. `more` gets each other option, and
    /// returns whether it knows that option.
    fn field(
        &self,
        [len, offset]: [&str; 2],
        options: &[&str],
        mut more: impl FnMut(&mut Field, &str, &str) -> Parsed<bool>,
    ) -> Parsed<Field> {
        let len = integer(len)?;
        let offset = self.number(offset)?;
        let mut field = Field {
            len,
            offset,
            relative: false,
            little_endian: false,
            radix: None,
            mask: u64::MAX,
            multiplier: 1,
            align: 1,
        };
        for option in options {
            let (word, value) = option.split_once(char::is_whitespace).unwrap_or((option, ""));
            match word.to_lowercase().as_str() {
                "relative" => field.relative = true,
                "big" => field.little_endian = false,
                "little" => field.little_endian = true,
                "string" => field.radix = field.radix.or(Some(0)),
                "dec" => field.radix = Some(10),
                "hex" => field.radix = Some(16),
                "oct" => field.radix = Some(8),
                word if more(&mut field, word, value)? => {}
                _ => return Err(format!("its option `{option}` is not supported")),
            }
        }
        let max_len = if field.radix.is_some() { 23 } else { 8 };
        if field.len > max_len {
            return Err("it reads too many bytes".into());
        }
        Ok(field)
    }

    pub fn test(&self, parts: &[&str]) -> Parsed<Step> {
        let [len, operator, value, offset, options @ ..] = parts else {
            return Err("it needs a length, an operator, a value and an offset".into());
        };
        let field = self.field([len, offset], options, |field, word, value| {
            if word != "bitmask" {
                return Ok(false);
            }
            field.mask = integer::<u32>(value)?.into();
            Ok(field.mask != 0)
        })?;
        let (negated, operator) = self::operator(operator)?;
        let value = self.variable(value).map_or_else(|| integer(value).map(Number::Is), Ok)?;
        Ok(Step::Test { field, operator, negated, value })
    }

    pub fn jump(&self, parts: &[&str]) -> Parsed<Step> {
        let [len, offset, options @ ..] = parts else {
            return Err("it needs a length and an offset".into());
        };
        let mut from = Origin::Here;
        let mut after = 0;
        let field = self.field([len, offset], options, |field, word, value| {
            match word {
                "from_beginning" => from = Origin::Start,
                "from_end" => from = Origin::End,
                "post_offset" => after = integer::<i32>(value)?.into(),
                _ => return scaling(field, word, value),
            }
            Ok(true)
        })?;
        Ok(Step::Jump { field, from, after })
    }

    pub fn extract(&mut self, parts: &[&str]) -> Parsed<Step> {
        let [len, offset, name, options @ ..] = parts else {
            return Err("it needs a length, an offset and a name".into());
        };
        if self.0.len() == VARIABLES || self.variable(name).is_some() {
            return Err("the name is taken, or there are more than 8".into());
        }
        let field = self.field([len, offset], options, scaling)?;
        self.0.push((*name).into());
        Ok(Step::Extract { field, variable: self.0.len() - 1, then: None })
    }

    pub fn math(&mut self, parts: &[&str]) -> Parsed<Step> {
        let value = |key: &str| {
            let found = parts.iter().find_map(|part| part.strip_prefix(key)?.strip_prefix(' '));
            found.map(str::trim).ok_or_else(|| format!("it needs `{key}`"))
        };
        let arithmetic = match value("oper")? {
            "+" => Arithmetic::Add,
            "-" => Arithmetic::Subtract,
            "*" => Arithmetic::Multiply,
            "/" => Arithmetic::Divide,
            "<<" => Arithmetic::ShiftLeft,
            ">>" => Arithmetic::ShiftRight,
            other => return Err(format!("`{other}` is no operator")),
        };
        let operand = self.number(value("rvalue")?)?;
        let mut plain = vec![value("bytes")?, value("offset")?, value("result")?];
        for part in parts {
            match part.split_whitespace().collect::<Vec<_>>()[..] {
                ["bytes" | "offset" | "result" | "oper" | "rvalue", _] => {}
                ["endian" | "string", option] | [option @ "relative"] => plain.push(option),
                _ => return Err(format!("its option `{part}` is not supported")),
            }
        }
        let mut step = self.extract(&plain)?;
        if let Step::Extract { then, .. } = &mut step {
            *then = Some((arithmetic, operand));
        }
        Ok(step)
    }

    pub fn data_at(&self, parts: &[&str]) -> Parsed<Step> {
        let (negated, at) = negation(parts.first().unwrap_or(&""));
        let has =
            |word: &str| parts.iter().skip(1).filter(|it| it.eq_ignore_ascii_case(word)).count();
        if 1 + has("relative") + has("rawbytes") == parts.len() {
            Ok(Step::DataAt { at: self.number(at)?, relative: has("relative") > 0, negated })
        } else {
            Err("it has an option that is not supported".into())
        }
    }
}

/// Parses `multiplier` and `align`, and returns whether `word` was one of them.
fn scaling(field: &mut Field, word: &str, value: &str) -> Parsed<bool> {
    match word {
        "multiplier" => field.multiplier = integer::<u16>(value)?.into(),
        "align" if value.is_empty() => field.align = 4,
        "align" => field.align = integer::<u8>(value)?.max(1).into(),
        _ => return Ok(false),
    }
    Ok(true)
}

/// Parses a comparison, and returns whether it is negated too.
pub fn operator(text: &str) -> Parsed<(bool, Operator)> {
    let (negated, sign) = negation(text);
    let operator = match sign {
        "<" => Operator::Less,
        "<=" => Operator::AtMost,
        "=" | "==" | "" => Operator::Equal,
        ">=" => Operator::AtLeast,
        ">" => Operator::Greater,
        "&" => Operator::And,
        "^" => Operator::Xor,
        other => return Err(format!("`{other}` is no operator")),
    };
    Ok((negated, operator))
}

pub fn base64_decode(parts: &[&str]) -> Parsed<Step> {
    let mut decode = Base64 { len: 0, offset: 0, relative: false, steps: Vec::new() };
    for part in parts {
        match part.split_whitespace().collect::<Vec<_>>()[..] {
            [] => {}
            ["bytes", len] => decode.len = integer(len)?,
            ["offset", offset] => decode.offset = integer::<u32>(offset)? as usize,
            ["relative"] => decode.relative = true,
            _ => return Err(format!("its option `{part}` is not supported")),
        }
    }
    if decode.len == 0 {
        decode.len = u16::MAX.into();
    }
    Ok(Step::Base64(decode))
}

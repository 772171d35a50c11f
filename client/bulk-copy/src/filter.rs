//! `--where` for files, which have no server to do it: comparisons of columns and constants, with SQL's logic of NULL.

use std::cmp::Ordering;

use pgcdc_error::{Error, Result};
use pgcdc_tabular::column::{Column, names};
use pgcdc_tabular::error::{Could, refusal};
use pgcdc_tabular::value::{Spelling, Type, Value};
use regex::{Regex, RegexBuilder};
use sqlparser::ast::{self, BinaryOperator, Expr, UnaryOperator};
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

use crate::selection::require;

const GRAMMAR: &str = "For files it takes columns and constants with =, <>, <, <=, >, >=, IN, BETWEEN, LIKE, ILIKE, IS \
                       NULL, AND, OR and NOT. Text goes in single quotes.";

/// Keeps a time with no offset apart from an instant. They compare as if it were in UTC.
const AS_GIVEN: Spelling = Spelling { is_local: true, ..Spelling::CANONICAL };

pub struct Filter {
    /// The source's, in the order that `passes` takes their values.
    columns: Vec<usize>,
    condition: Condition,
}

enum Condition {
    /// Both operands are compared as the type.
    Compare(Operand, fn(Ordering) -> bool, Operand, Type),
    IsNull(usize),
    Like(usize, Regex),
    Not(Box<Condition>),
    Any(Vec<Condition>),
}

enum Operand {
    Column(usize),
    Constant(Value<'static>),
}

struct Compiler<'c> {
    sources: &'c [Column],
    columns: Vec<usize>,
    /// Otherwise the sources' types are not known yet, and only the columns are of interest.
    is_typed: bool,
}

impl Filter {
    pub fn new(text: &str, sources: &[Column]) -> Result<Self> {
        Self::compile(text, sources, true)
    }

    /// The columns that it will read.
    pub fn survey(text: &str, sources: &[Column]) -> Result<Vec<usize>> {
        Self::compile(text, sources, false).map(|filter| filter.columns)
    }

    fn compile(text: &str, sources: &[Column], is_typed: bool) -> Result<Self> {
        let parsed = Parser::new(&PostgreSqlDialect {}).try_with_sql(text).and_then(|mut parser| {
            let expression = parser.parse_expr()?;
            parser.expect_token(&Token::EOF).map(|_| expression)
        });
        let expression = parsed.map_err(|error| refusal(format!("could not read --where: {error}"), GRAMMAR))?;
        let mut compiler = Compiler { sources, columns: Vec::new(), is_typed };
        let condition = compiler.condition(&expression)?;
        Ok(Self { columns: compiler.columns, condition })
    }

    pub fn columns(&self) -> &[usize] {
        &self.columns
    }

    pub fn passes(&self, values: &[Value]) -> bool {
        self.condition.holds(values) == Some(true)
    }

    /// Whether the value at this place is compared with another time, and just one of the two has an offset.
    pub fn mixes_zones(&self, place: usize, values: &[Value]) -> bool {
        self.condition.mixes_zones(place, values)
    }
}

impl Condition {
    fn mixes_zones(&self, place: usize, values: &[Value]) -> bool {
        match self {
            Self::Compare(left, _, right, _) => {
                let has_offset = |operand: &Operand| {
                    let value = match operand {
                        Operand::Constant(value) => value,
                        Operand::Column(place) => &values[*place],
                    };
                    (*value != Value::Null && value.is_finite()).then_some(matches!(value, Value::Instant(_)))
                };
                [left, right].iter().any(|operand| matches!(operand, Operand::Column(own) if *own == place))
                    && has_offset(left).zip(has_offset(right)).is_some_and(|(left, right)| left != right)
            }
            Self::Not(condition) => condition.mixes_zones(place, values),
            Self::Any(conditions) => conditions.iter().any(|condition| condition.mixes_zones(place, values)),
            Self::IsNull(_) | Self::Like(..) => false,
        }
    }

    fn holds(&self, values: &[Value]) -> Option<bool> {
        match self {
            Self::Compare(left, test, right, kind) => {
                let value = |operand: &Operand| match operand {
                    Operand::Constant(value) => value.clone(),
                    Operand::Column(place) => widened(&values[*place], kind),
                };
                value(left).compare(&value(right)).map(test)
            }
            Self::IsNull(place) => Some(values[*place] == Value::Null),
            Self::Like(place, pattern) => match &values[*place] {
                Value::Null => None,
                Value::Bytes(bytes) => Some(pattern.is_match(&String::from_utf8_lossy(bytes))),
                value => Some(pattern.is_match(value.print(&mut String::new()))),
            },
            Self::Not(condition) => condition.holds(values).map(|holds| !holds),
            Self::Any(conditions) => {
                let mut outcome = Some(false);
                for condition in conditions {
                    match condition.holds(values) {
                        Some(true) => return Some(true),
                        None => outcome = None,
                        Some(false) => {}
                    }
                }
                outcome
            }
        }
    }

    fn negated_if(self, is_negated: bool) -> Self {
        if is_negated { Self::Not(self.into()) } else { self }
    }

    fn both(one: Self, other: Self) -> Self {
        Self::Any(vec![one.negated_if(true), other.negated_if(true)]).negated_if(true)
    }
}

/// Beside a float, a number is the nearest float, as in PostgreSQL.
fn widened<'a>(value: &Value<'a>, kind: &Type) -> Value<'a> {
    kind.fit(value.clone(), AS_GIVEN).unwrap_or_else(|_| match value.to_string().parse() {
        Ok(nearest) if *kind == Type::Double => Value::Double(nearest),
        _ => value.clone(),
    })
}

fn unsupported(expression: &Expr) -> Error {
    refusal(format!("--where cannot use {expression}"), GRAMMAR)
}

impl Compiler<'_> {
    fn condition(&mut self, expression: &Expr) -> Result<Condition> {
        let truth = |is_true| Expr::value(ast::Value::Boolean(is_true));
        Ok(match expression {
            Expr::Nested(inner) => self.condition(inner)?,
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => self.condition(expr)?.negated_if(true),
            Expr::BinaryOp { left, op, right } => match op {
                BinaryOperator::And => Condition::both(self.condition(left)?, self.condition(right)?),
                BinaryOperator::Or => Condition::Any(vec![self.condition(left)?, self.condition(right)?]),
                BinaryOperator::Eq => self.compare(left, Ordering::is_eq, right)?,
                BinaryOperator::NotEq => self.compare(left, Ordering::is_ne, right)?,
                BinaryOperator::Lt => self.compare(left, Ordering::is_lt, right)?,
                BinaryOperator::LtEq => self.compare(left, Ordering::is_le, right)?,
                BinaryOperator::Gt => self.compare(left, Ordering::is_gt, right)?,
                BinaryOperator::GtEq => self.compare(left, Ordering::is_ge, right)?,
                _ => return Err(unsupported(expression)),
            },
            Expr::IsNull(column) => Condition::IsNull(self.column(column)?),
            Expr::IsNotNull(column) => Condition::IsNull(self.column(column)?).negated_if(true),
            Expr::InList { expr, list, negated } => Condition::Any(
                list.iter().map(|item| self.compare(expr, Ordering::is_eq, item)).collect::<Result<_>>()?,
            )
            .negated_if(*negated),
            Expr::Between { expr, negated, low, high } => {
                Condition::both(self.compare(expr, Ordering::is_ge, low)?, self.compare(expr, Ordering::is_le, high)?)
                    .negated_if(*negated)
            }
            Expr::Like { negated, any: false, expr, pattern, escape_char: None }
            | Expr::ILike { negated, any: false, expr, pattern, escape_char: None } => {
                let Some(Value::Text(pattern)) = constant(pattern) else { return Err(unsupported(pattern)) };
                Condition::Like(self.column(expr)?, like(&pattern, matches!(expression, Expr::ILike { .. }))?)
                    .negated_if(*negated)
            }
            Expr::Identifier(_) => self.compare(expression, Ordering::is_eq, &truth(true))?,
            _ => return Err(unsupported(expression)),
        })
    }

    fn column(&mut self, expression: &Expr) -> Result<usize> {
        let Expr::Identifier(name) = expression else { return Err(unsupported(expression)) };
        let source = require(names(self.sources), &name.value, "--where")?;
        Ok(self.columns.iter().position(|&known| known == source).unwrap_or_else(|| {
            self.columns.push(source);
            self.columns.len() - 1
        }))
    }

    fn compare(&mut self, left: &Expr, test: fn(Ordering) -> bool, right: &Expr) -> Result<Condition> {
        let mut operand = |expression| {
            constant(expression)
                .map_or_else(|| self.column(expression).map(Operand::Column), |value| Ok(Operand::Constant(value)))
        };
        let mut operands = [operand(left)?, operand(right)?];
        let kind_of = |place: &usize| &self.sources[self.columns[*place]].kind;
        let kind = match &mut operands {
            _ if !self.is_typed => Some(Type::TEXT),
            [Operand::Column(one), Operand::Column(other)] => {
                kind_of(one).join(kind_of(other)).and_then(|kind| comparable(&kind).pop())
            }
            [Operand::Column(place), Operand::Constant(value)] | [Operand::Constant(value), Operand::Column(place)] => {
                let is_of_kind = |kind: &Type| match value {
                    Value::Number(_) => kind.is_number(),
                    Value::Boolean(_) => *kind == Type::Boolean,
                    _ => true,
                };
                let fitted = comparable(kind_of(place)).into_iter().filter(is_of_kind).find_map(|kind| {
                    let fitted = kind.fit(widened(value, &kind), AS_GIVEN).ok()?;
                    Some((kind, fitted))
                });
                fitted.map(|(kind, fitted)| {
                    *value = fitted;
                    kind
                })
            }
            _ => None,
        };
        let Some(kind) = kind else {
            let shown = |expression: &Expr, operand: &Operand| match operand {
                Operand::Column(place) => format!("{expression} ({})", kind_of(place)),
                Operand::Constant(_) => expression.to_string(),
            };
            let message =
                format!("--where cannot compare {} with {}", shown(left, &operands[0]), shown(right, &operands[1]));
            return Err(refusal(
                message,
                "Give a constant of the column's type. A column of a CSV file takes the type of its --cast.",
            ));
        };
        let [left, right] = operands;
        Ok(Condition::Compare(left, test, right, kind))
    }
}

/// The types that a column can be compared as, the narrowest first.
fn comparable(kind: &Type) -> Vec<Type> {
    match kind {
        Type::Integer(_) => vec![Type::BIGINT, Type::Numeric(None)],
        Type::Numeric(_) | Type::Money => vec![Type::Numeric(None)],
        Type::Real | Type::Double => vec![Type::Double],
        Type::Date => vec![Type::Date, Type::Timestamp(6)],
        Type::Time(_) => vec![Type::Time(6)],
        Type::Timestamp(_) | Type::Instant(_) => vec![Type::Instant(6)],
        Type::Text(_) => vec![Type::TEXT],
        Type::Boolean | Type::Bytes | Type::Uuid => vec![kind.clone()],
        _ => Vec::new(),
    }
}

fn constant(expression: &Expr) -> Option<Value<'static>> {
    let number = |text: String| Type::Numeric(None).fit(Value::Text(text.into()), Spelling::CANONICAL).ok();
    match expression {
        Expr::Nested(inner) => constant(inner),
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => number(format!("-{}", constant(expr)?)),
        Expr::Value(literal) => match &literal.value {
            ast::Value::Null => Some(Value::Null),
            ast::Value::Boolean(value) => Some(Value::Boolean(*value)),
            ast::Value::Number(digits, _) => number(digits.clone()),
            other => other.clone().into_string().map(|text| Value::Text(text.into())),
        },
        Expr::TypedString(ast::TypedString { data_type, value, .. }) => {
            typed(data_type, Value::Text(value.value.clone().into_string()?.into()))
        }
        Expr::Cast { expr, data_type, .. } => typed(data_type, constant(expr)?),
        _ => None,
    }
}

fn typed(name: &ast::DataType, value: Value<'static>) -> Option<Value<'static>> {
    Type::named(&name.to_string()).fit(value, Spelling::CANONICAL).ok()
}

fn like(pattern: &str, ignores_case: bool) -> Result<Regex> {
    let (mut expression, mut letters) = (String::from("^"), pattern.chars());
    while let Some(letter) = letters.next() {
        expression += &match letter {
            '%' => ".*".into(),
            '_' => ".".into(),
            '\\' => regex::escape(&letters.next().unwrap_or('\\').to_string()),
            other => regex::escape(&other.to_string()),
        };
    }
    RegexBuilder::new(&(expression + "$"))
        .case_insensitive(ignores_case)
        .dot_matches_new_line(true)
        .build()
        .could("use the pattern", pattern)
}

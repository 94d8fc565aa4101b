//! The names that PostgreSQL gives to select-list items without `AS`.

use crate::syntax::tree::{child, strings};
use pg_query::NodeEnum;
use pg_query::protobuf::{AExprKind, MinMaxOp, ResTarget, SubLinkType};
use std::sync::LazyLock;

/// An item whose name a rewrite must preserve.
#[derive(Clone, Copy)]
pub struct Unlabelled<'a> {
    pub target: &'a ResTarget,
    pub name: &'a str,
}

/// An item's name and the node that gives it. `first_output` names the first column of a subquery.
pub fn implied<'a>(
    node: &'a NodeEnum,
    first_output: &dyn Fn(&NodeEnum) -> Option<&'a str>,
) -> Option<(&'a str, &'a NodeEnum)> {
    if let Some(found) = firm(node, first_output) {
        return Some(found);
    }
    match node {
        NodeEnum::TypeCast(cast) => Some((strings(&cast.type_name.as_ref()?.names).pop()?, node)),
        NodeEnum::CaseExpr(_) => Some(("case", node)),
        NodeEnum::CollateClause(collate) => implied(child(&collate.arg)?, first_output),
        NodeEnum::AIndirection(subscripted) => implied(child(&subscripted.arg)?, first_output),
        _ => None,
    }
}

/// A name that survives a cast or a `CASE` around it.
fn firm<'a>(
    node: &'a NodeEnum,
    first_output: &dyn Fn(&NodeEnum) -> Option<&'a str>,
) -> Option<(&'a str, &'a NodeEnum)> {
    let name = match node {
        NodeEnum::ColumnRef(reference) => strings(&reference.fields).pop()?,
        NodeEnum::FuncCall(call) => strings(&call.funcname).pop()?,
        NodeEnum::AIndirection(selected) => match strings(&selected.indirection).pop() {
            Some(field) => field,
            None => return firm(child(&selected.arg)?, first_output),
        },
        NodeEnum::TypeCast(cast) => return firm(child(&cast.arg)?, first_output),
        NodeEnum::CollateClause(collate) => return firm(child(&collate.arg)?, first_output),
        NodeEnum::CaseExpr(case) => return firm(child(&case.defresult)?, first_output),
        NodeEnum::SubLink(link) => match link.sub_link_type() {
            SubLinkType::ExistsSublink => "exists",
            SubLinkType::ArraySublink => "array",
            SubLinkType::ExprSublink => first_output(child(&link.subselect)?)?,
            _ => return None,
        },
        NodeEnum::AExpr(expression) if expression.kind() == AExprKind::AexprNullif => "nullif",
        NodeEnum::MinMaxExpr(extreme) if extreme.op() == MinMaxOp::IsGreatest => "greatest",
        NodeEnum::MinMaxExpr(_) => "least",
        NodeEnum::AArrayExpr(_) => "array",
        NodeEnum::RowExpr(_) => "row",
        NodeEnum::CoalesceExpr(_) => "coalesce",
        NodeEnum::GroupingFunc(_) => "grouping",
        NodeEnum::XmlSerialize(_) => "xmlserialize",
        NodeEnum::XmlExpr(xml) => keyword(&xml.op().as_str_name()["IS_".len()..])?,
        NodeEnum::SqlvalueFunction(value) => {
            keyword(value.op().as_str_name()["SVFOP_".len()..].trim_end_matches("_N"))?
        }
        NodeEnum::JsonFuncExpr(json) => keyword(json.op().as_str_name().trim_end_matches("_OP"))?,
        NodeEnum::JsonParseExpr(_) => "json",
        NodeEnum::JsonScalarExpr(_) => "json_scalar",
        NodeEnum::JsonSerializeExpr(_) => "json_serialize",
        NodeEnum::JsonObjectConstructor(_) => "json_object",
        NodeEnum::JsonArrayConstructor(_) | NodeEnum::JsonArrayQueryConstructor(_) => "json_array",
        NodeEnum::JsonObjectAgg(_) => "json_objectagg",
        NodeEnum::JsonArrayAgg(_) => "json_arrayagg",
        _ => return None,
    };
    Some((name, node))
}

fn keyword(spelled: &str) -> Option<&'static str> {
    const KEYWORDS: &str = "current_date current_time current_timestamp localtime localtimestamp current_role \
        current_user user session_user current_catalog current_schema xmlconcat xmlelement xmlforest xmlparse xmlpi \
        xmlroot json_exists json_query json_value";
    KEYWORDS.split(' ').find(|keyword| keyword.eq_ignore_ascii_case(spelled))
}

/// `column1`, `column2` and so on, for as many columns as a row can have.
pub fn values_column(index: usize) -> &'static str {
    static NAMES: LazyLock<Vec<String>> =
        LazyLock::new(|| (1..=1664).map(|number| format!("column{number}")).collect());
    NAMES.get(index).map_or("?column?", String::as_str)
}

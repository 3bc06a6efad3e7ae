"""The languages that are indexed, each with tree-sitter query patterns that find its definitions.

A pattern captures the name as `@name`, and the whole definition under its kind, such as `@function`. If two patterns
find the same name, the earlier one wins. The tag queries that come with the grammars are not used: most of their
matches are references, C's leaves out a function's body, and TypeScript's misses ordinary functions.
"""

import re

from msgspec import Struct


class IndexedLanguage(Struct, frozen=True):
    """How to parse one programming language and find its definitions."""

    name: str  # the name that editors use for it
    grammar: str  # "package:function", where the function returns the tree-sitter grammar
    patterns: str


_PYTHON = """
(class_definition body: (block (function_definition name: (_) @name) @method))
(class_definition body: (block (decorated_definition (function_definition name: (_) @name) @method)))
(function_definition name: (_) @name) @function
(class_definition name: (_) @name) @class
(type_alias_statement left: (type [(identifier) @name (generic_type (identifier) @name)])) @type
(module (expression_statement (assignment left: (identifier) @name) @constant))
"""

_RUST = """
(impl_item body: (_ (function_item name: (_) @name) @method))
(trait_item body: (_ [(function_item name: (_) @name) (function_signature_item name: (_) @name)] @method))
[(function_item name: (_) @name) (function_signature_item name: (_) @name)] @function
[(struct_item name: (_) @name) (union_item name: (_) @name)] @class
[(enum_item name: (_) @name) (type_item name: (_) @name)] @type
(trait_item name: (_) @name) @interface
(mod_item name: (_) @name body: (_)) @module
(macro_definition name: (_) @name) @macro
[(const_item name: (_) @name) (static_item name: (_) @name)] @constant
"""

_FUNCTION_VALUE = "[(arrow_function) (function_expression) (generator_function)]"
_ECMASCRIPT = f"""
(method_definition name: (_) @name) @method
(pair key: (property_identifier) @name value: {_FUNCTION_VALUE}) @method
[(function_declaration name: (_) @name) (generator_function_declaration name: (_) @name)] @function
(variable_declarator name: (identifier) @name value: {_FUNCTION_VALUE}) @function
(assignment_expression
  left: [(identifier) @name (member_expression property: (_) @name)] right: {_FUNCTION_VALUE}) @function
[(class_declaration name: (_) @name) (class name: (_) @name)] @class
(program (lexical_declaration (variable_declarator name: (identifier) @name) @constant))
(export_statement (lexical_declaration (variable_declarator name: (identifier) @name) @constant))
"""
_JAVASCRIPT = f"{_ECMASCRIPT} (field_definition property: (_) @name value: {_FUNCTION_VALUE}) @method"
_TYPESCRIPT = f"""{_ECMASCRIPT}
(public_field_definition name: (_) @name value: {_FUNCTION_VALUE}) @method
[(method_signature name: (_) @name) (abstract_method_signature name: (_) @name)] @method
(function_signature name: (_) @name) @function
(abstract_class_declaration name: (_) @name) @class
(interface_declaration name: (_) @name) @interface
[(type_alias_declaration name: (_) @name) (enum_declaration name: (_) @name)] @type
(internal_module name: (_) @name) @module
"""

_GO = """
(function_declaration name: (_) @name) @function
(method_declaration name: (_) @name) @method
(type_spec name: (_) @name type: (struct_type)) @class
(type_spec name: (_) @name type: (interface_type)) @interface
[(type_spec name: (_) @name) (type_alias name: (_) @name)] @type
(source_file (const_declaration (const_spec name: (identifier) @name) @constant))
"""

_JAVA = """
[(method_declaration name: (_) @name) (constructor_declaration name: (_) @name)] @method
[(class_declaration name: (_) @name) (record_declaration name: (_) @name)] @class
[(interface_declaration name: (_) @name) (annotation_type_declaration name: (_) @name)] @interface
(enum_declaration name: (_) @name) @type
"""

# In C and C++ the name lies somewhere inside a declarator, as in `char *(*name(int))[2]`.
_C = """
(function_definition declarator: (_) @name) @function
(declaration
  declarator: [
    (function_declarator declarator: (identifier))
    (pointer_declarator declarator: (function_declarator declarator: (identifier)))] @name) @function
[(struct_specifier name: (_) @name body: (_)) (union_specifier name: (_) @name body: (_))] @class
[(enum_specifier name: (_) @name body: (_)) (type_definition declarator: (_) @name)] @type
[(preproc_function_def name: (_) @name) (preproc_def name: (_) @name value: (_))] @macro
"""
_CPP = f"""
(field_declaration_list (function_definition declarator: (_) @name) @method)
(field_declaration
  declarator: [
    (function_declarator declarator: (field_identifier))
    (_ (function_declarator declarator: (field_identifier)))] @name) @method
(function_definition
  declarator: [
    (function_declarator declarator: (qualified_identifier))
    (_ (function_declarator declarator: (qualified_identifier)))] @name) @method
{_C}
(class_specifier name: (_) @name body: (_)) @class
(alias_declaration name: (_) @name) @type
(namespace_definition name: (_) @name) @module
"""

_RUBY = """
(program (method name: (_) @name) @function)
[(method name: (_) @name) (singleton_method name: (_) @name)] @method
(class name: (_) @name) @class
(module name: (_) @name) @module
(assignment left: (constant) @name) @constant
"""

CPP = IndexedLanguage("cpp", "tree_sitter_cpp:language", _CPP)

_SUFFIXES = {
    "py pyi": IndexedLanguage("python", "tree_sitter_python:language", _PYTHON),
    "rs": IndexedLanguage("rust", "tree_sitter_rust:language", _RUST),
    "js mjs cjs jsx": IndexedLanguage("javascript", "tree_sitter_javascript:language", _JAVASCRIPT),
    "ts mts cts": IndexedLanguage("typescript", "tree_sitter_typescript:language_typescript", _TYPESCRIPT),
    "tsx": IndexedLanguage("typescript", "tree_sitter_typescript:language_tsx", _TYPESCRIPT),
    "go": IndexedLanguage("go", "tree_sitter_go:language", _GO),
    "java": IndexedLanguage("java", "tree_sitter_java:language", _JAVA),
    "c h": IndexedLanguage("c", "tree_sitter_c:language", _C),
    "cc cpp cxx hh hpp hxx cu cuh": CPP,
    "rb rake": IndexedLanguage("ruby", "tree_sitter_ruby:language", _RUBY),
}
BY_SUFFIX = {f".{suffix}": language for suffixes, language in _SUFFIXES.items() for suffix in suffixes.split()}

_ALIASES = {
    "py": "python",
    "rs": "rust",
    "js jsx javascriptreact": "javascript",
    "ts tsx typescriptreact": "typescript",
    "golang": "go",
    "c++ cuda cuda-cpp": "cpp",
    "rb": "ruby",
}
_BY_ALIAS = {alias: name for aliases, name in _ALIASES.items() for alias in aliases.split()}
_FAMILIES = (("javascript", "typescript"), ("c", "cpp"))
_ONLY_IN_CPP = re.compile(r"^[ \t]*(?:class \w|namespace \w|template ?<)", re.MULTILINE)


def language_of(path: str, source: str) -> IndexedLanguage:
    suffix = suffix_of(path)
    return CPP if suffix == ".h" and _ONLY_IN_CPP.search(source) else BY_SUFFIX[suffix]


def suffix_of(path: str) -> str:
    return path[path.rfind(".") :].lower()


def indexed_name(language: str) -> str:
    """Return the name that the index uses for a language, such as "python" for "py"."""
    return _BY_ALIAS.get(language.lower(), language.lower())


def family(language: str) -> tuple[str, ...]:
    """Return the languages whose definitions code in this language can use, including itself."""
    name = indexed_name(language)
    return next((names for names in _FAMILIES if name in names), (name,))

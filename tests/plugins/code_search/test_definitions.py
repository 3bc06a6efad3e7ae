import pytest

from tabby_plugins.code_search.definitions import MAX_BODY_LINES, find_definitions
from tabby_plugins.code_search.languages import language_of

SAMPLES = {
    "a.py": (
        "LIMIT = 3\nclass Shape:\n    @property\n    def area(self): ...\n    def grow(self): ...\n"
        "async def fetch(): call()\ntype Pair = int\n",
        "constant LIMIT, class Shape, method area, method grow, function fetch, type Pair",
    ),
    "a.rs": (
        "pub struct Shape;\nimpl Shape { pub fn area(&self) {} }\ntrait Draw { fn draw(&self); }\nenum Side {}\n"
        "mod inner { fn free() { call(); } }\nmacro_rules! twice { () => {} }\nconst MAX: u8 = 1;\nmod elsewhere;",
        "class Shape, method area, interface Draw, method draw, type Side, module inner, function free, macro twice, "
        "constant MAX",
    ),
    "a.jsx": (
        "export const App = () => <b/>;\nclass Shape { area() {} onClick = () => 1 }\nfunction* walk() { let x = 1 }\n"
        "exports.load = function () {};\nconst MAX = 1;",
        "function App, class Shape, method area, method onClick, function walk, function load, constant MAX",
    ),
    "a.ts": (
        "interface Draw { draw(): void }\ntype Id = string;\nenum Side { A }\nexport function load<T>(a: T) {}\n"
        "abstract class Shape { abstract area(): number }\nnamespace Geo {}\nconst cast = (a) => <Id>a;",
        "interface Draw, method draw, type Id, type Side, function load, class Shape, method area, module Geo, "
        "function cast",
    ),
    "a.tsx": ("export const App = (p: Props) => <b>{p.a}</b>;\nclass Shape {}", "function App, class Shape"),
    "a.go": (
        "package a\nconst Max = 1\ntype Shape struct{}\ntype Draw interface{}\ntype Id int\n"
        "func (s Shape) Area() {}\nfunc Load() { call() }\n",
        "constant Max, class Shape, interface Draw, type Id, method Area, function Load",
    ),
    "A.java": (
        "class Shape { Shape() {} int area() { return call(); } }\ninterface Draw {}\nenum Side {}\nrecord P(int x) {}",
        "class Shape, method Shape, method area, interface Draw, type Side, class P",
    ),
    "a.c": (
        "#define MAX 1\n#define GUARD\nstruct shape { int w; };\ntypedef int (*visit)(int);\nchar *copy(char *s);\n"
        "static char **split(char *s) { struct shape local; return call(s); }\nint (*hook)(void);\n",
        "macro MAX, class shape, type visit, function copy, function split",
    ),
    "a.cpp": (
        "namespace geo {\nclass Shape { int area() const; int &side() { return w; } };\n}\n"
        "int geo::Shape::area() const { return 1; }\ntemplate <class T> T &pick(T &a) { return a; }\nusing Id = int;\n"
        "bool operator==(A a, A b) { return true; }",
        "module geo, class Shape, method area, method side, method area, function pick, type Id, function operator==",
    ),
    "b.cpp": (
        "struct A { operator bool () const { return 1; } };\nA::operator const char *() noexcept { return 0; }\n"
        "int f [[nodiscard]] (int) { return 1; }\ntypedef int T [[deprecated]];\nint (g /* old */)(int) {}\n",
        "class A, method operator bool, function operator const char *, function f, type T, function g",
    ),
    "a.h": ("class Shape { void grow(); };", "class Shape, method grow"),
    "a.rb": (
        "module Geo\n  class A::Shape\n    MAX = 1\n    def valid?; end\n    def self.build; end\n  end\nend\n"
        "def load; call; end\n",
        "module Geo, class Shape, constant MAX, method valid?, method build, function load",
    ),
}


def definitions(path, text):
    return list(find_definitions(text, language_of(path, text)))


@pytest.mark.parametrize("path", SAMPLES)
def test_each_definition_is_found_once_and_no_reference_is(path):
    text, expected = SAMPLES[path]
    assert ", ".join(f"{found.kind} {found.name}" for found in definitions(path, text)) == expected


def test_a_c_function_has_its_body():
    text = "static int\ntwice(int a) {\n  return 2 * a;\n}"
    assert [found.body for found in definitions("a.c", text)] == [text]


def test_a_member_is_dedented_and_knows_its_owner():
    _, method, function = definitions("a.py", "class A:\n    def f(self):\n        return 'é'\ndef g(): ...\n")
    assert (method.body, method.owner, function.owner) == ("def f(self):\n    return 'é'", "A", "")


def test_a_long_body_is_cut_but_searched_to_its_end():
    [found] = definitions("a.py", "def f():\n" + "    step()\n" * 200 + "    finale()\n")
    assert len(found.body.splitlines()) == MAX_BODY_LINES
    assert "finale" in found.searched


def test_the_comment_above_is_searched():
    [found] = definitions("a.go", "package a\n// Load reads the ledger.\nfunc Load() {}\n")
    assert "ledger" in found.searched


def test_a_syntax_error_spares_the_rest_of_the_file():
    names = [found.name for found in definitions("a.py", "def before(): ...\nx = = 1\ndef after(): ...\n")]
    assert {"before", "after"} <= set(names)

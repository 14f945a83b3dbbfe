"""One whole game of microRTS against a scripted bot: what is on the board, which orders are legal, and the clock.

Each unit has the same 86 orders, and a cell is y * size + x. Cells and directions are those of our view, in which we
always start at the top left: from the engine's other corner, the board is turned by half a circle.

    0        wait
    1-12     move, harvest, return: each up, right, down, left
    13-36    produce a base, barracks, worker, light, heavy or ranged unit: each in those four directions
    37-85    attack one of the 7 x 7 cells around the unit, row by row
"""

import functools
from typing import Any, NamedTuple

from envs.microrts.board import BARRACKS, BASE, ENEMY, HEAVY, LIGHT, PILE, RANGED, SELF, WORKER, units_on
from envs.microrts.engine import find_engine, hidden_field, start_jvm
from envs.microrts.orders import ATTACK, DIRECTIONS, HARVEST, MOVE, NOOP, PRODUCE, RETURN

BOTS = {
    "RandomBiased": "ai.RandomBiasedAI",
    "LightRush": "ai.abstraction.LightRush",
    "WorkerRush": "ai.abstraction.WorkerRush",
    "Coac": "ai.coac.CoacAI",
    "HeavyRush": "ai.abstraction.HeavyRush",
    "RangedRush": "ai.abstraction.RangedRush",
    "WorkerDefense": "ai.abstraction.WorkerDefense",
    "Passive": "ai.PassiveAI",
    "Random": "ai.RandomAI",
    "LightDefense": "ai.abstraction.LightDefense",
    "HeavyDefense": "ai.abstraction.HeavyDefense",
    "RangedDefense": "ai.abstraction.RangedDefense",
    "WorkerRushPlusPlus": "ai.abstraction.WorkerRushPlusPlus",
    "SimpleEconomyRush": "ai.abstraction.SimpleEconomyRush",
    "EconomyRush": "ai.abstraction.EconomyRush",
    "EconomyRushBurster": "ai.abstraction.EconomyRushBurster",
    "EconomyMilitaryRush": "ai.abstraction.EconomyMilitaryRush",
    "EMRDeterministico": "ai.abstraction.EMRDeterministico",
    "CRush_V1": "ai.abstraction.cRush.CRush_V1",
    "CRush_V2": "ai.abstraction.cRush.CRush_V2",
}
CORNERS = ("top-left", "bottom-right")  # of the engine's players 0 and 1
COSTS = {BASE: 10, BARRACKS: 5, WORKER: 1, LIGHT: 2, HEAVY: 2, RANGED: 2}
PRODUCTS = {BASE: (WORKER,), BARRACKS: (LIGHT, HEAVY, RANGED), WORKER: (BASE, BARRACKS)}
RANGES = {WORKER: 1, LIGHT: 1, HEAVY: 1, RANGED: 3}  # of the units that move and attack
WAIT_TICKS = 10  # or a unit that waits would be asked again at every tick
MAX_TICKS = 2000


class Order(NamedTuple):
    kind: int
    dy: int = 0
    dx: int = 0
    product: int = 0


ORDERS = [Order(NOOP)]
ORDERS += [Order(kind, *step) for kind in (MOVE, HARVEST, RETURN) for step in DIRECTIONS]
ORDERS += [Order(PRODUCE, *step, product) for product in COSTS for step in DIRECTIONS]
ORDERS += [Order(ATTACK, dy, dx) for dy in range(-3, 4) for dx in range(-3, 4)]
NUMBERS = {order: number for number, order in enumerate(ORDERS)}


class Engine:
    """The Java classes, and the start of a game on the map of this size."""

    def __init__(self, size: int) -> None:
        import jpype

        folder = find_engine()
        start_jvm(folder)
        self.find = jpype.JClass
        self.unit_action = self.find("rts.UnitAction")
        self.player_action = self.find("rts.PlayerAction")
        self.types = self.find("rts.units.UnitTypeTable")()
        path = folder / f"maps/{size}x{size}/basesWorkers{size}x{size}.xml"
        board = self.find("rts.PhysicalGameState").load(str(path), self.types)
        self.start = self.find("rts.GameState")(board, self.types)
        self.sampler = hidden_field(self.find("util.Sampler")(), "generator")  # of RandomBiased, in all games

    def bot(self, name: str) -> Any:
        """One of BOTS, or any other by its Java class, such as ai.mcts.naivemcts.NaiveMCTS."""
        try:
            return self.find(BOTS.get(name, name))(self.types)
        except TypeError as error:
            raise ValueError(f"the engine has no bot {name} that is built from a unit type table alone") from error

    def action(self, order: Order, y: int, x: int) -> Any:
        if order.kind == NOOP:
            return self.unit_action(NOOP, WAIT_TICKS)
        if order.kind == ATTACK:
            return self.unit_action(ATTACK, x + order.dx, y + order.dy)
        direction = DIRECTIONS.index((order.dy, order.dx))
        if order.kind == PRODUCE:
            return self.unit_action(PRODUCE, direction, self.types.getUnitType(order.product - 1))
        return self.unit_action(order.kind, direction)

    def order(self, action: Any, y: int, x: int) -> Order:
        """The reverse of `action`."""
        kind = int(action.getType())
        if kind == ATTACK:
            return Order(ATTACK, action.getLocationY() - y, action.getLocationX() - x)
        if kind == NOOP or action.getDirection() not in range(len(DIRECTIONS)):
            return Order(NOOP)
        return Order(kind, *DIRECTIONS[action.getDirection()], action.getUnitType().ID + 1 if kind == PRODUCE else 0)


engine_for = functools.cache(Engine)


class Game:
    """We are the engine's `player`, 0 or 1. The attributes that `look` sets describe the board in our view."""

    def __init__(self, size: int, bot: str, seed: int, player: int = 0) -> None:
        self.size = size
        self.player = player
        self.engine = engine_for(size)
        self.state = self.engine.start.clone()
        self.board = self.state.getPhysicalGameState()
        self.bot = self.engine.bot(bot)
        self.teacher: Any = None
        self.generator = self.engine.find("java.util.Random")(seed)
        self.ticks = 0
        self.over = False
        self.look()

    def turn(self, cell: int) -> int:
        """From the engine's cell to that of our view, or back."""
        return self.size**2 - 1 - cell if self.player else cell

    def turn_order(self, order: Order) -> Order:
        return order._replace(dy=-order.dy, dx=-order.dx) if self.player else order

    def look(self) -> None:
        self.units = units_on(self.state, self.player)
        usage = self.state.getResourceUsage()  # what the orders in progress have claimed
        self.claimed = {self.turn(int(cell)) for cell in usage.getPositionsUsed().toArray()}
        self.money = int(self.state.getPlayer(self.player).getResources() - usage.getResourcesUsed(self.player))
        self.idle = {}  # the Java objects of our units that await an order, by cell
        for cell, unit in self.units.items():
            if unit.owner == SELF and unit.doing == NOOP:  # one that was told to wait looks the same
                y, x = divmod(self.turn(cell), self.size)
                java_unit = self.board.getUnitAt(x, y)
                if self.state.getActionAssignment(java_unit) is None:
                    self.idle[cell] = java_unit

    def legal_orders(self, cell: int) -> list[int]:
        """The game's rules for an idle unit. Asking the engine about each order would take far longer."""
        unit = self.units[cell]
        y, x = divmod(cell, self.size)
        orders = [Order(NOOP)]
        for dy, dx in DIRECTIONS:
            if not (0 <= y + dy < self.size and 0 <= x + dx < self.size):
                continue
            next_cell = cell + dy * self.size + dx
            other = self.units.get(next_cell)
            if other is None and next_cell not in self.claimed:
                orders += [Order(MOVE, dy, dx)] if unit.type in RANGES else []
                affordable = [product for product in PRODUCTS.get(unit.type, ()) if COSTS[product] <= self.money]
                orders += [Order(PRODUCE, dy, dx, product) for product in affordable]
            elif other and unit.type == WORKER and other.type == PILE and not unit.load:
                orders.append(Order(HARVEST, dy, dx))
            elif other and unit.type == WORKER and (other.type, other.owner) == (BASE, SELF) and unit.load:
                orders.append(Order(RETURN, dy, dx))
        for dy, dx in self.steps_to_enemies(cell):
            if dy**2 + dx**2 <= RANGES.get(unit.type, 0) ** 2:
                orders.append(Order(ATTACK, dy, dx))
        return [NUMBERS[order] for order in orders]

    def steps_to_enemies(self, cell: int) -> list[tuple[int, int]]:
        y, x = divmod(cell, self.size)
        enemies = (other for other, unit in self.units.items() if unit.owner == ENEMY)
        return [(other // self.size - y, other % self.size - x) for other in enemies]

    def action(self, cell: int, order: Order) -> Any:
        return self.engine.action(self.turn_order(order), *divmod(self.turn(cell), self.size))

    def advice(self, teacher: str) -> dict[int, int]:
        """The order that this bot would give each idle unit in our place, or to wait where it gives no legal one."""
        self.teacher = self.teacher or self.engine.bot(teacher)  # for the whole game, since a bot has a memory
        self.engine.sampler.set(None, self.generator)
        actions = self.teacher.getAction(self.player, self.state)
        numbers = dict.fromkeys(self.idle, 0)
        for cell, unit in self.idle.items():
            if (action := actions.getAction(unit)) is not None:
                order = self.turn_order(self.engine.order(action, *divmod(self.turn(cell), self.size)))
                numbers[cell] = NUMBERS[order] if NUMBERS.get(order) in self.legal_orders(cell) else 0
        return numbers

    def engine_allows(self, cell: int, action: Any) -> bool:
        unit = self.idle[cell]
        return bool(unit.canExecuteAction(action, self.state) and self.state.isUnitActionAllowed(unit, action))

    def give(self, cell: int, number: int) -> bool:
        """Whether the engine took the order. If not, the unit waits."""
        order = ORDERS[number]
        action = self.action(cell, order)
        taken = order.kind == NOOP or self.engine_allows(cell, action)
        orders = self.engine.player_action()
        orders.addUnitAction(self.idle.pop(cell), action if taken else self.engine.action(Order(NOOP), 0, 0))
        self.state.issue(orders)
        return taken

    def play_on(self) -> None:
        """Until one of our units needs an order, or the game ends."""
        self.engine.sampler.set(None, self.generator)
        enemy = 1 - self.player
        can_act = self.state.canExecuteAnyAction
        cycle = self.state.cycle
        while not self.over and self.ticks < MAX_TICKS and not can_act(self.player):
            if can_act(enemy):
                self.state.issueSafe(self.bot.getAction(enemy, self.state))
            self.over = bool(cycle())
            self.ticks += 1
        self.look()

    def lead(self) -> int:
        """The hit points of all our units, less those of the enemy's."""
        signs = {SELF: 1, ENEMY: -1}
        return sum(signs.get(unit.owner, 0) * unit.hit_points for unit in self.units.values())

    def result(self) -> int:
        """1 if we have won, -1 if the bot has, and otherwise 0."""
        return {self.player: 1, 1 - self.player: -1}.get(self.state.winner(), 0) if self.over else 0
